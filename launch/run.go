package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

// Options connect a job to the program that runs it.
type Options struct {
	// The ranks' lines go to these, labelled, or nowhere if they are nil. Stderr also gets
	// news of waits and restarts. A slow writer holds up only Run's return. One that fails with
	// EPIPE stops the job as SIGTERM does.
	Stdout, Stderr io.Writer

	// Signals are passed on to the ranks. SIGUSR1 and SIGUSR2 ask for nothing more. Any other stops
	// the job after the grace period, and a second SIGINT at once.
	Signals <-chan os.Signal

	cluster.Patience
}

// A launcher is one run of a job.
type launcher struct {
	Job
	engine   cluster.Engine
	patience cluster.Patience
	signals  <-chan os.Signal
	console  *label.Console
	logs     string // the job's own directory in LogDir

	allocation *cluster.Job
	workers    []*cluster.Worker // those of its nodes that are not lost
}

// Run runs a job to its end, and returns once none of its processes is left. If the ranks started
// and did not all succeed, the error wraps a [*Failure]. The end of ctx kills them at once.
func Run(ctx context.Context, engine cluster.Engine, job Job, options Options) (err error) {
	if err := job.validate(); err != nil {
		return err
	}
	job.ID = cmp.Or(job.ID, strings.ToLower(rand.Text()[:10]))
	job.Grace = cmp.Or(job.Grace, defaultGrace)
	l := &launcher{Job: job, engine: engine, patience: options.Patience, signals: options.Signals}
	if l.logs, err = makeLogDirectory(job.LogDir, job.ID); err != nil {
		return err
	}
	l.console = label.NewConsole(cmp.Or(options.Stdout, io.Discard), cmp.Or(options.Stderr, io.Discard))
	if l.logs != "" {
		l.console.Printf("logs are in %s", l.logs)
	}
	err = errors.Join(l.run(ctx), l.release())
	return cmp.Or(err, l.finishOutput(ctx))
}

func (l *launcher) run(ctx context.Context) error {
	if err := l.unlessStopped(ctx, l.allocate); err != nil {
		return err
	}
	for number, restarts := 0, 0; ; number++ {
		err := l.attempt(ctx, number)
		failure, failed := errors.AsType[*Failure](err)
		elastic := l.MinNodes > 0 && l.MinNodes < l.Nodes
		if !failed || failure.wanted || restarts == l.MaxRestarts && !elastic {
			return err
		}

		var lost bool
		if l.unlessStopped(ctx, func(ctx context.Context) error {
			lost = l.clear(ctx)
			return ctx.Err()
		}) != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		if lost && elastic && len(byNode(l.workers)) >= l.MinNodes {
			l.console.Printf("%v%sgoing on with %s", err, hint.Break, countRanks(len(l.workers)))
			continue // which can happen only so often, and so is not counted
		}
		if restarts++; restarts > l.MaxRestarts {
			return err
		}
		l.console.Printf("%v%srestart %d of %d", err, hint.Break, restarts, l.MaxRestarts)
		if lost {
			if stuck := l.unlessStopped(ctx, l.replace); stuck != nil {
				return fmt.Errorf("cannot restart: %w", stuck)
			}
		}
	}
}

// unlessStopped runs a step during which there are no ranks to signal, and so no grace period.
func (l *launcher) unlessStopped(ctx context.Context, step func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = step(ctx)
	}()
	for {
		select {
		case <-done:
			return err
		case signal := <-l.signals:
			if number := numberOf(signal); !isNotice(number) {
				cancel()
				<-done
				return stoppedBy(number)
			}
		}
	}
}

// finishOutput waits for the console's reader, who may never come, unless it is told to stop.
func (l *launcher) finishOutput(ctx context.Context) error {
	closed := make(chan error, 1)
	go func() { closed <- l.console.Close() }()
	return l.unlessStopped(context.WithoutCancel(ctx), func(ctx context.Context) error {
		select {
		case err := <-closed:
			return err
		case <-ctx.Done():
			return nil
		}
	})
}

func (l *launcher) role(name string) *Role {
	return &l.Roles[slices.IndexFunc(l.Roles, func(r Role) bool { return r.Name == name })]
}

func countRanks(n int) string {
	if n == 1 {
		return "1 rank"
	}
	return fmt.Sprint(n, " ranks")
}

// isNotice reports whether a signal is for the ranks to interpret, usually as "save a checkpoint".
func isNotice(signal syscall.Signal) bool {
	return signal == syscall.SIGUSR1 || signal == syscall.SIGUSR2
}

func numberOf(signal os.Signal) syscall.Signal {
	number, _ := signal.(syscall.Signal)
	return cmp.Or(number, syscall.SIGTERM)
}
