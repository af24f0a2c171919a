package slurm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// cancellation says why Slurm has ended the job that an option of squeue selects. It is nil for one
// that runs, has failed or is not known.
func cancellation(ctx context.Context, selector string) error {
	text, _ := run(ctx, "squeue", "--all", "--noheader", "--states=all", "--format=%i %T %r", selector)
	var id, state, reason string
	_, _ = fmt.Sscan(text, &id, &state, &reason)
	switch {
	case state == "TIMEOUT" || state == "DEADLINE" || reason == "TimeLimit":
		return fmt.Errorf("%w: Slurm job %s reached its time limit", cluster.ErrCancelled, id)
	case state == "PREEMPTED":
		return fmt.Errorf("%w: Slurm job %s was preempted", cluster.ErrCancelled, id)
	case state == "CANCELLED", state == "COMPLETING" && reason != "NodeDown": // which hides the state to come
		return fmt.Errorf("%w: Slurm job %s was cancelled", cluster.ErrCancelled, id)
	}
	return nil
}

// TimeLeft returns the time until the limit of the batch job that this process runs in.
func (*Engine) TimeLeft(ctx context.Context) (time.Duration, error) {
	const fix = "submit it with sbatch --requeue --time=..., or leave out {Requeue}"
	if enclosingJob() == "" {
		return 0, hint.With(errors.New("only a Slurm batch job can be queued again"), fix)
	}
	text, err := run(ctx, "squeue", "--noheader", "--jobs="+enclosingTask(), "--Format=BatchFlag,Requeue,TimeLeft")
	if err != nil {
		return 0, err
	}
	if words := strings.Fields(text); len(words) >= 3 && words[0] != "0" && words[1] == "1" {
		if left, ok := parseTime(words[2]); ok {
			return left, nil
		}
	}
	return 0, hint.With(fmt.Errorf("Slurm job %s has no time limit, or cannot be queued again", enclosingTask()), fix) //nolint:staticcheck // a name
}

// parseTime reads [DAYS-][HOURS:]MINUTES:SECONDS.
func parseTime(text string) (_ time.Duration, ok bool) {
	days, clock, hasDays := strings.Cut(text, "-")
	if !hasDays {
		days, clock = "0", text
	}
	if strings.Count(clock, ":") == 1 {
		clock = "0:" + clock
	}
	var d, h, m, s time.Duration
	_, err := fmt.Sscanf(days+"-"+clock, "%d-%d:%d:%d", &d, &h, &m, &s)
	return (24*d+h)*time.Hour + m*time.Minute + s*time.Second, err == nil
}

// Requeue ends the batch job that this process runs in, and has Slurm start it again.
func (*Engine) Requeue(ctx context.Context) error {
	_, err := run(ctx, "scontrol", "requeue", enclosingTask())
	return err
}
