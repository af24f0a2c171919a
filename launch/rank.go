package launch

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/label"
)

// A rank is one process of an attempt.
type rank struct {
	place
	signals        chan syscall.Signal
	stdout, stderr tail
	hear           func(pipe string, data []byte) // from its observer

	// These are set when it has ended.
	ended bool
	err   error
}

func newRank(p place) *rank { return &rank{place: p, signals: make(chan syscall.Signal, 8)} }

// signal never waits. A rank that has missed several signals is on a node that will be lost.
func (r *rank) signal(signal syscall.Signal) {
	offer(r.signals, signal)
}

// runRank runs a rank to its end, or kills it at ctx's.
func (l *launcher) runRank(ctx context.Context, w *world, r *rank) error {
	var closers []io.Closer
	defer func() {
		for _, c := range closers {
			c.Close()
		}
	}()
	output := func(t *tail, stream Streams, to label.Stream, file string) io.Writer {
		writers := []io.Writer{t}
		keep := func(w io.WriteCloser) { writers, closers = append(writers, w), append(closers, w) }
		if l.hidden(r.local)&stream == 0 {
			keep(l.console.Writer(to, r.label()))
		}
		if l.logs != "" {
			keep(openLog(l.logDirectory(w, r.place), file, l.console))
		}
		return io.MultiWriter(writers...)
	}

	args, python := l.command(r.place)
	return r.worker.Run(ctx, cluster.Command{
		Args:    args,
		Env:     l.environment(w, r.place),
		Dir:     l.Dir,
		Private: l.private(w, r),
		Stdout:  output(&r.stdout, Stdout, label.Stdout, "stdout.log"),
		Stderr:  output(&r.stderr, Stderr, label.Stderr, "stderr.log"),
		Signals: r.signals,
		// A DataLoader fails when its workers are signalled, which would spoil the checkpoint.
		// Another command may be a script that wraps the trainer.
		SignalGroup: !python,
	})
}

// signalBehind waits a moment for the launcher's own copy of the signal that has killed a rank.
// Slurm signals all of a job's processes at once, and that is no rank's failure.
func (l *launcher) signalBehind(r *rank) syscall.Signal {
	exit, exited := errors.AsType[*cluster.ExitError](r.err)
	if !exited || exit.Code != codeSignal+int(syscall.SIGTERM) {
		return 0
	}
	select {
	case signal := <-l.signals:
		return numberOf(signal)
	case <-time.After(time.Second / 4):
		return 0
	}
}
