package launch_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster/local"
	"github.com/lockstep/lockstep/launch"
)

// A fakeBatchJob has a time limit, and counts how often it is queued again.
type fakeBatchJob struct {
	limit    time.Time
	requeued int
}

func (j *fakeBatchJob) TimeLeft(context.Context) (time.Duration, error) {
	return time.Until(j.limit), nil
}

func (j *fakeBatchJob) Requeue(context.Context) error {
	j.requeued++
	return nil
}

func TestAJobIsStoppedAndQueuedAgainBeforeItsTimeLimit(t *testing.T) {
	t.Parallel()
	for name, job := range map[string]launch.Job{"one launcher": shell(1, `idle`), "a rendezvous": rendezvousJob(t, 1, 1, `idle`)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			job.Grace, job.MaxRestarts = time.Second, 1
			batch := &fakeBatchJob{limit: time.Now().Add(35 * time.Second)}
			err := launch.Run(t.Context(), &local.Engine{}, job, launch.Options{Requeue: batch})
			failure, _ := errors.AsType[*launch.Failure](err)
			if failure == nil || failure.Code != 124 || batch.requeued != 1 || time.Now().After(batch.limit) {
				t.Errorf("got %v, and %d requeues, %v before the limit", err, batch.requeued, time.Until(batch.limit))
			}
		})
	}
}
