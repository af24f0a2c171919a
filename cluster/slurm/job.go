package slurm

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"io"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A job is an allocation that this process asked for.
type job struct {
	name   string // unique, so that it can be cancelled before its id is known
	id     string // once it is granted
	salloc *client
}

//go:embed holder.sh
var holder string

func submit(e *Engine, want demand) (j *job, err error) {
	j = &job{name: "lockstep-" + rand.Text()[:8]}
	var minutes, gres string
	if e.Time > 0 {
		minutes = strconv.Itoa(int(math.Ceil(e.Time.Minutes())))
	}
	if want.each.GPUs > 0 || len(want.each.Custom) > 0 {
		gres = gresOption(want.each, e.GPUType)
	}
	j.salloc, err = startClient("salloc", append([]string{
		"/bin/sh", "-c", holder, "lockstep", j.name, "--quiet", "--no-kill",
		option("--partition", e.Partition), option("--account", e.Account), option("--time", minutes),
		fmt.Sprintf("--nodes=%d", want.count), "--ntasks-per-node=1", cpuOption(want.each), gres,
		listOption("--nodelist", want.named), listOption("--exclude", want.foreign), option("--mem", e.Memory),
	}, e.SallocOptions...)...)
	if err != nil {
		return nil, err
	}
	return j, nil
}

// hopeless matches the reasons for which Slurm queues a job that it will never start: the job
// alone is beyond a limit of its partition, QOS or account.
var hopeless = regexp.MustCompile(`^(Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|(QOS|Assoc)Max\w*Per(Job|Node)\w*)$`)

// await returns once the job is granted.
func (j *job) await(ctx context.Context, waiting func(string)) error {
	granted := func(l line) bool {
		if id, ok := strings.CutPrefix(l.text, "lockstep "); ok {
			j.id = id
		}
		return j.id != ""
	}
	return j.salloc.read(ctx, granted, func() error {
		// If the controller is too busy to answer, salloc still holds our place in the queue.
		text, _ := j.squeue(ctx, "--states=PENDING", "--format=%i %r")
		id, reason, _ := strings.Cut(text, " ")
		if hopeless.MatchString(reason) {
			return hint.With(fmt.Errorf("%w: Slurm would hold job %s for ever, for the reason %s", cluster.ErrNeverFits, id, reason),
				"ask for less or a shorter {Time}, or choose another {Partition} or {Account}; 'scontrol show partition' lists limits")
		}
		if reason != "" && reason != "None" { // which means that the scheduler has yet to look
			waiting(fmt.Sprintf("Slurm job %s is queued (%s)", id, reason))
		}
		return nil
	})
}

func (j *job) squeue(ctx context.Context, options ...string) (string, error) {
	text, err := run(ctx, append([]string{"squeue", "--me", "--all", "--noheader", "--name=" + j.name}, options...)...)
	return strings.TrimSpace(text), err
}

func (j *job) release(ctx context.Context) error {
	if j.id == "" {
		_, _ = run(ctx, "scancel", "--name="+j.name) // the holder does so too, but later
	} else {
		_, _ = io.WriteString(j.salloc.input, "done\n") // unless the job has ended already
	}
	j.salloc.stop()
	var state string
	err := awaitGone(ctx, func() (listed bool, err error) {
		state, err = j.squeue(ctx, "--format=%T")
		return state != "", err
	})
	if err == nil && state != "" && state != "COMPLETING" {
		err = fmt.Errorf("it is still %s", state)
	}
	if err != nil {
		return hint.With(fmt.Errorf("releasing Slurm job %s: %w", j.name, err), "run scancel --name=%s", j.name)
	}
	return nil
}
