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
	"time"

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

	// Summary, if it is set, is called at the end of a job whose ranks have run.
	Summary func(*Summary)

	// Requeue, if it is set, has the job stopped shortly before its time limit, and queued again.
	Requeue cluster.Requeuer

	cluster.Patience
}

// A launcher is one run of a job.
type launcher struct {
	Job
	engine   cluster.Engine
	patience cluster.Patience
	signals  <-chan os.Signal
	console  *label.Console
	logs     string          // the job's own directory in LogDir
	lifetime context.Context // ends when Run returns, and so releases the timers

	fleet   fleet
	summary *Summary // of the last attempt
	warned  []string // the reasons for which groups cannot be watched

	requeuer cluster.Requeuer
	timeUp   <-chan time.Time
	requeues bool
}

// Run runs a job to its end, and returns once none of its processes is left. If the ranks started
// and did not all succeed, the error wraps a [*Failure]. The end of ctx kills them at once.
func Run(ctx context.Context, engine cluster.Engine, job Job, options Options) (err error) {
	if err := job.validate(); err != nil {
		return err
	}
	job.ID = cmp.Or(job.ID, strings.ToLower(rand.Text()[:10]))
	job.Grace = cmp.Or(job.Grace, defaultGrace)
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	l := &launcher{Job: job, lifetime: lifetime, engine: engine, patience: options.Patience, signals: options.Signals, requeuer: options.Requeue}
	l.fleet = &allocation{launcher: l}
	if l.logs, err = makeLogDirectory(job.LogDir, job.ID); err != nil {
		return err
	}
	l.console = label.NewConsole(cmp.Or(options.Stdout, io.Discard), cmp.Or(options.Stderr, io.Discard))
	if l.logs != "" {
		l.console.Printf("logs are in %s", l.logs)
	}
	if job.Rendezvous != nil {
		err = errors.Join(l.takePart(ctx), l.fleet.release())
	} else {
		err = l.supervise(ctx)
	}
	if l.summary != nil {
		for _, line := range l.summary.Findings() {
			l.console.Printf("%s", line)
		}
		if options.Summary != nil {
			options.Summary(l.summary)
		}
	}
	return cmp.Or(err, l.finishOutput(ctx))
}

// supervise gets the nodes, makes attempts on them, and gives them back.
func (l *launcher) supervise(ctx context.Context) error {
	err := l.unlessStopped(ctx, func(ctx context.Context) error {
		if err := l.watchTimeLimit(ctx); err != nil {
			return err
		}
		return l.fleet.gather(ctx, false)
	})
	if err == nil {
		err = l.makeAttempts(ctx)
	}
	if err = errors.Join(err, l.fleet.release()); l.requeues {
		l.console.Printf("queueing the job again")
		err = errors.Join(err, l.requeuer.Requeue(ctx))
	}
	return err
}

// requeueMargin is the time that the launcher has to clean up before the time limit.
const requeueMargin = 15 * time.Second

// watchTimeLimit sets a timer that leaves the ranks their grace period. It fails if too little time is left.
func (l *launcher) watchTimeLimit(ctx context.Context) error {
	if l.requeuer == nil {
		return nil
	}
	left, err := l.requeuer.TimeLeft(ctx)
	if err == nil && left < 2*requeueMargin+l.Grace {
		return hint.With(fmt.Errorf("the job has %v left, so it would only ever be queued again", left), "ask for more time, or lower {Grace}")
	}
	l.timeUp = time.After(left - l.Grace - requeueMargin)
	return err
}

func (l *launcher) makeAttempts(ctx context.Context) error {
	for number, restarts := 0, 0; ; number++ {
		err := l.attempt(ctx, number)
		failure, failed := errors.AsType[*Failure](err)
		if !failed || failure.wanted || restarts == l.MaxRestarts && !l.elastic() {
			return err
		}

		var lost bool
		if l.unlessStopped(ctx, func(ctx context.Context) error {
			lost = l.fleet.clear(ctx)
			if failure.grows {
				return l.fleet.grow(ctx)
			}
			return ctx.Err()
		}) != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		enough := !lost || l.elastic() && len(byNode(l.fleet.workers())) >= l.MinNodes
		if enough && (lost || failure.grows) { // which is not the job's fault, and so is not counted
			l.console.Printf("%v%sgoing on with %s", err, hint.Break, countRanks(len(l.fleet.workers())))
			continue
		}
		if restarts++; restarts > l.MaxRestarts {
			return err
		}
		l.console.Printf("%v%srestart %d of %d", err, hint.Break, restarts, l.MaxRestarts)
		if !enough {
			if stuck := l.unlessStopped(ctx, func(ctx context.Context) error { return l.fleet.gather(ctx, true) }); stuck != nil {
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
	if i := slices.IndexFunc(l.Roles, func(r Role) bool { return r.Name == name }); i >= 0 {
		return &l.Roles[i]
	}
	return &Role{Name: name} // of another launcher
}

func (l *launcher) lostAfter() time.Duration { return cmp.Or(l.patience.LostAfter, 30*time.Second) }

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
