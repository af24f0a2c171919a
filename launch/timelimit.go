package launch

import (
	"context"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

const (
	// requeueMargin is the time that the launcher keeps for itself before the time limit, to release the
	// nodes and queue the job again.
	requeueMargin = 15 * time.Second
	// recheckTimeout bounds the last query of the time limit, so that most of the margin remains.
	recheckTimeout = requeueMargin / 3
)

// A timeLimit says when to stop a job so that it can be queued again before the cluster kills it.
type timeLimit struct {
	requeuer cluster.Requeuer // nil if the job is not to be queued again
	grace    time.Duration

	timer   <-chan time.Time // nil unless it is running
	reached bool
}

// setTimer asks how much time is left, and sets a timer that leaves the ranks their grace period. It
// fails if too little time is left for the ranks to run at all.
func (t *timeLimit) setTimer(ctx context.Context) error {
	if t.requeuer == nil {
		return nil
	}
	left, err := t.requeuer.TimeLeft(ctx)
	if err == nil && left < 2*requeueMargin+t.grace {
		return hint.With(fmt.Errorf("the job has %v left, so it would only ever be queued again", left), "ask for more time, or lower {Grace}")
	}
	t.timer = time.After(left - t.grace - requeueMargin)
	return err
}

// confirm is called when the timer has fired, and reports whether the job must stop now. If the limit has
// moved, confirm sets the timer again instead. Slurm moves the limit when somebody raises it, and by
// the time for which the job was suspended.
func (t *timeLimit) confirm(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, recheckTimeout)
	defer cancel()
	if t.setTimer(ctx) != nil {
		t.timer, t.reached = nil, true
	}
	return t.reached
}
