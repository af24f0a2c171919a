package launch

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cluster"
)

// echoPatience is how long an echo waits for the failure that caused it.
const echoPatience = 5 * time.Second

// An attempt supervises one start of the ranks. A single goroutine takes each event in turn:
//
//	running ── a failure, a stall or a signal ──▶ stopping ── the grace period ──▶ killed
//	   └── an echo ──▶ waiting for its cause ───────▲
type attempt struct {
	*launcher
	*world
	kill context.CancelFunc

	verdict     error     // why it is stopping, once it is
	echo        *rank     // the first
	interrupted bool      // by SIGINT
	spared      time.Time // until when ranks may be saving after a notice
	quietAt     time.Time // when quiet is due

	// Each of these is nil unless it is due.
	echoOver, quiet, slow, graceOver <-chan time.Time
}

// attempt runs all ranks once, and returns when all have ended.
func (l *launcher) attempt(ctx context.Context, number int) error {
	w := l.number(number)
	master := l.workers[0]
	w.masterAddr, w.masterPort = cmp.Or(l.MasterAddr, master.Node.Address), l.MasterPort
	if w.masterPort == 0 {
		err := l.unlessStopped(ctx, func(ctx context.Context) (err error) {
			w.masterPort, err = master.FreePort(ctx)
			return err
		})
		if _, lost := errors.AsType[*cluster.LostError](err); lost {
			return blame(&rank{err: err})
		} else if err != nil {
			return err
		}
	}

	alive, kill := context.WithCancel(ctx)
	defer kill()
	ended := make(chan *rank)
	for _, r := range w.ranks {
		go func() {
			r.err = l.runRank(alive, w, r)
			ended <- r
		}()
	}
	a := &attempt{launcher: l, world: w, kill: kill}
	a.supervise(ended)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return a.verdict
}

func (a *attempt) supervise(ended <-chan *rank) {
	if a.StallTimeout > 0 {
		a.listen(a.StallTimeout)
	}
	abandoned := a.console.Abandoned()
	for running := len(a.ranks); running > 0; {
		select {
		case r := <-ended:
			running--
			a.onEnd(r)
		case signal := <-a.signals:
			a.onSignal(numberOf(signal))
		case <-abandoned:
			abandoned = nil
			a.onAbandoned()
		case <-a.echoOver:
			a.fail(blame(a.echo))
		case <-a.quiet:
			a.onQuiet()
		case <-a.slow:
			a.console.Printf("stopping after a failure: waiting up to %v for %s to stop", a.Grace, countRanks(running))
		case <-a.graceOver:
			a.console.Printf("warning: killing %s that did not stop within the grace period of %v", countRanks(running), a.Grace)
			a.kill()
		}
	}
	if a.verdict == nil && a.echo != nil {
		a.fail(blame(a.echo))
	}
}

func (a *attempt) onEnd(r *rank) {
	r.ended = true
	switch {
	case r.err == nil || a.verdict != nil:
	case !isEcho(r):
		a.fail(blame(r))
	case a.echo == nil:
		a.echo, a.echoOver = r, time.After(echoPatience)
	}
}

// fail stops the ranks, but lets them finish a checkpoint that a notice has asked for. A failure
// that follows one is the ranks' way to leave, and no reason to restart.
func (a *attempt) fail(err error) {
	saving := time.Until(a.spared)
	if failure, _ := errors.AsType[*Failure](err); saving > 0 && failure.Rank >= 0 {
		failure.wanted = true
		a.stop(err, saving)
	} else {
		a.stop(err, a.Grace)
		a.forward(syscall.SIGTERM)
	}
	a.slow = time.After(2 * time.Second)
}

func (a *attempt) stop(verdict error, grace time.Duration) {
	a.verdict, a.graceOver, a.echoOver, a.quiet = verdict, time.After(grace), nil, nil
}

func (a *attempt) onSignal(signal syscall.Signal) {
	switch {
	case isNotice(signal):
		a.console.Printf("passing on %s", unix.SignalName(signal))
		a.spared = time.Now().Add(a.Grace)
	case signal == syscall.SIGINT && a.interrupted:
		a.kill()
		return
	case a.verdict == nil:
		a.console.Printf("passing on %s; the ranks have %v to stop", unix.SignalName(signal), a.Grace)
		a.stop(stoppedBy(signal), a.Grace)
	default:
		a.forgoRestart()
	}
	a.interrupted = a.interrupted || signal == syscall.SIGINT
	a.forward(signal)
}

// onAbandoned ends a job whose output has lost its reader, as a pipeline expects. Ranks that are
// stopping already are left alone: Ctrl-C ends tee at once, while they still save a checkpoint.
func (a *attempt) onAbandoned() {
	if a.verdict == nil {
		a.stop(stoppedBy(syscall.SIGPIPE), a.Grace)
		a.forward(syscall.SIGTERM)
	}
	a.forgoRestart()
}

func (a *attempt) forgoRestart() {
	failure, _ := errors.AsType[*Failure](a.verdict)
	failure.wanted = true
}

func (a *attempt) forward(signal syscall.Signal) {
	for _, r := range a.ranks {
		r.signal(signal)
	}
}

// onQuiet fails the attempt if no rank has printed since the timer was set, or else sets it anew.
func (a *attempt) onQuiet() {
	silence := a.StallTimeout
	for _, r := range a.ranks {
		silence = min(silence, time.Since(r.lastUsed().written()))
	}
	switch {
	case silence < a.StallTimeout:
		a.listen(a.StallTimeout - silence)
	case time.Since(a.quietAt) > time.Second/4: // this process was suspended, and has output to read
		a.listen(min(a.StallTimeout, 5*time.Second))
	default:
		a.fail(stalled(a.ranks, a.StallTimeout))
	}
}

func (a *attempt) listen(d time.Duration) { a.quiet, a.quietAt = time.After(d), time.Now().Add(d) }
