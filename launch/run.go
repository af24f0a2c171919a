package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/launch/internal/signals"
)

// Options connect a job to the program that runs it.
type Options struct {
	// Stdout and Stderr get the ranks' lines, each labelled with its rank. Stderr also gets the
	// launcher's messages about waits and restarts. A nil writer discards its lines. A slow writer
	// never holds up the ranks, but Run waits for it before returning. A writer that fails with EPIPE
	// stops the job as SIGTERM does.
	Stdout, Stderr io.Writer

	// Signals are passed on to the ranks. SIGUSR1 and SIGUSR2 have no other effect. Any other signal
	// stops the job within the grace period, and a second SIGINT kills the ranks at once.
	Signals <-chan os.Signal

	// Summary, if it is set, is called at the end of a job whose ranks have run.
	Summary func(*Summary)

	// Requeue, if it is set, is used to queue the job again. The job is then stopped shortly before
	// its time limit.
	Requeue cluster.Requeuer

	cluster.Patience
}

// idLength is the number of random characters in the id of a job that was given none.
const idLength = 10

// Run runs a job to its end, and returns once none of the job's processes is left. If the ranks started
// and did not all succeed, the error wraps a [*Failure]. If ctx ends, the ranks are killed at once.
func Run(ctx context.Context, engine cluster.Engine, job Job, options Options) error {
	if err := job.validate(); err != nil {
		return err
	}
	job.ID = cmp.Or(job.ID, strings.ToLower(rand.Text()[:idLength]))
	job.Grace = cmp.Or(job.Grace, defaultGrace)
	logDir, err := makeLogDirectory(job.LogDir, job.ID)
	if err != nil {
		return err
	}
	console := label.NewConsole(cmp.Or(options.Stdout, io.Discard), cmp.Or(options.Stderr, io.Discard))
	if logDir != "" {
		console.Printf("logs are in %s", logDir)
	}

	nodes := &allocation{
		job:      job,
		engine:   engine,
		patience: options.Patience,
		console:  console,
		runner:   rankRunner{job: job, console: console, logDir: logDir},
	}
	var summary *Summary
	if job.Rendezvous == nil {
		summary, err = newSupervisor(job, nodes, console, options.Signals, options.Requeue).run(ctx)
	} else {
		summary, err = runAsMember(ctx, job, nodes, console, options)
		err = errors.Join(err, nodes.release())
	}

	if summary != nil {
		for _, line := range summary.Findings() {
			console.Printf("%s", line)
		}
		if options.Summary != nil {
			options.Summary(summary)
		}
	}
	return cmp.Or(err, flushConsole(ctx, console, options.Signals))
}

// flushConsole waits until all output has been written. The reader of the output may never read it,
// so a signal ends the wait.
func flushConsole(ctx context.Context, console *label.Console, received <-chan os.Signal) error {
	closed := make(chan error, 1)
	go func() { closed <- console.Close() }()
	return runInterruptibly(context.WithoutCancel(ctx), received, func(ctx context.Context) error {
		select {
		case err := <-closed:
			return err
		case <-ctx.Done():
			return nil
		}
	})
}

// runInterruptibly runs a step, and cancels the step if a signal to stop is received. It is for the
// times when no ranks are running, so there is no grace period.
func runInterruptibly(ctx context.Context, received <-chan os.Signal, step func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- step(ctx) }()
	for {
		select {
		case err := <-done:
			return err
		case signal := <-received:
			if number := signals.Number(signal); !signals.IsUserDefined(number) {
				cancel()
				<-done
				return stoppedBy(number)
			}
		}
	}
}
