package launch

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/waiting"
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
	kill  context.CancelFunc
	watch *waiting.Watch

	verdict     error         // why it is stopping, once it is
	echo        *rank         // the first
	interrupted bool          // by SIGINT
	spared      time.Time     // until when ranks may be saving after a notice
	lastOutput  time.Time     // of any rank, as the last tick saw it
	quiet       time.Duration // since that tick first saw it
	noticed     bool          // the present long wait has been looked at
	reported    []culprit

	// Each of these is nil unless it is due.
	echoOver, graceOver <-chan struct{}
	slow                <-chan time.Time
}

// attempt runs all ranks once, and returns when all have ended.
func (l *launcher) attempt(ctx context.Context, number int) error {
	w := l.number(number, byNode(l.fleet.workers()))
	w.masterAddr = cmp.Or(l.MasterAddr, w.ranks[0].worker.Node.Address)
	err := l.unlessStopped(ctx, func(ctx context.Context) (err error) {
		w.masterPort, err = l.fleet.reservePort(ctx, l.MasterPort)
		return err
	})
	if _, lost := errors.AsType[*cluster.LostError](err); lost {
		return blame(&rank{err: err}, "")
	} else if err != nil {
		return err
	}

	alive, kill := context.WithCancel(ctx)
	defer kill()
	var nodes []string
	for _, r := range w.ranks {
		nodes = append(nodes, r.worker.Node.Name)
	}
	a := &attempt{launcher: l, world: w, kill: kill, watch: waiting.NewWatch(nodes)}
	ended, more := make(chan *rank), make(chan struct{}, 1)
	for _, r := range w.ranks {
		r.hear = func(pipe string, data []byte) { a.watch.Hear(r.global, pipe, data) }
		go func() {
			r.err = l.fleet.run(alive, w, r)
			ended <- r
		}()
	}
	var looking sync.WaitGroup
	looking.Go(func() {
		if l.elastic() && w.nodes < l.Nodes && l.fleet.awaitMore(alive) {
			more <- struct{}{}
		}
	})
	a.supervise(ended, more)
	kill()
	looking.Wait()
	a.warnOfUnwatched()

	lost := slices.ContainsFunc(w.ranks, func(r *rank) bool { return errors.As(r.err, new(*cluster.LostError)) })
	if cause := l.fleet.cancelled(ctx, lost); cause != nil {
		a.verdict = &Failure{Rank: -1, Code: codeSignal + int(syscall.SIGTERM), text: hint.Message(cause), wanted: true}
	}
	l.summary = a.summarize()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return a.verdict
}

func (a *attempt) supervise(ended <-chan *rank, more <-chan struct{}) {
	abandoned, tick := a.console.Abandoned(), suspendaware.After(a.lifetime, waiting.TickInterval)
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
			a.fail(a.blameBehind(a.echo))
		case <-tick:
			tick = suspendaware.After(a.lifetime, waiting.TickInterval)
			a.warnOfUnwatched()
			a.checkHang()
			a.checkStall()
		case why := <-a.fleet.leaving():
			a.interrupt(why)
		case <-more:
			a.interrupt(&Failure{Rank: -1, Code: 1, grows: true, text: hint.Textf("stopping for more nodes to join")})
		case <-a.timeUp:
			a.onTimeUp()
		case <-a.slow:
			a.console.Printf("stopping after a failure: waiting up to %v for %s to stop", a.Grace, countRanks(running))
		case <-a.graceOver:
			a.graceOver = nil
			a.console.Printf("warning: killing %s that did not stop within the grace period of %v", countRanks(running), a.Grace)
			a.kill()
		}
	}
	if a.verdict == nil && a.echo != nil {
		a.fail(a.blameBehind(a.echo))
	}
}

func (a *attempt) onEnd(r *rank) {
	r.ended = true
	a.watch.End(r.global, ending(r), isEcho(r))
	if a.verdict == nil {
		if signal := a.signalBehind(r); signal != 0 {
			a.onSignal(signal)
		}
	}
	switch {
	case r.err == nil || a.verdict != nil:
	case !isEcho(r):
		a.fail(a.blame(r))
	case a.echo == nil:
		a.echo, a.echoOver = r, suspendaware.After(a.lifetime, echoPatience)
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
		a.terminate()
	}
	a.slow = time.After(2 * time.Second)
}

// interrupt stops ranks that have done nothing wrong.
func (a *attempt) interrupt(why error) {
	if a.verdict == nil {
		a.stop(why, a.Grace)
		a.terminate()
	}
}

// terminate also wakes the ranks that are suspended, which would otherwise sit out the grace period.
func (a *attempt) terminate() {
	a.forward(syscall.SIGTERM)
	a.forward(syscall.SIGCONT)
}

// stop settles the verdict. It adds the exceptions that ranks are handling, which they will not live to print.
func (a *attempt) stop(verdict error, grace time.Duration) {
	if failure, ok := errors.AsType[*Failure](verdict); ok {
		failure.text = append(failure.text, a.watch.Exceptions()...)
	}
	a.verdict, a.graceOver, a.echoOver = verdict, suspendaware.After(a.lifetime, grace), nil
}

func (a *attempt) onSignal(signal syscall.Signal) {
	switch {
	case isNotice(signal):
		a.console.Printf("passing on %s", unix.SignalName(signal))
		a.spared = time.Now().Add(a.Grace)
	case signal == syscall.SIGINT && a.interrupted:
		a.console.Printf("killing the ranks, on a second SIGINT")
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

// onTimeUp stops the job to be queued again, unless its time limit has moved meanwhile. Slurm moves
// the limit when it is raised, and by the time for which the job was suspended.
func (a *attempt) onTimeUp() {
	ctx, cancel := context.WithTimeout(a.lifetime, requeueMargin/3)
	defer cancel()
	if a.watchTimeLimit(ctx) == nil {
		return
	}
	a.timeUp, a.requeues = nil, true
	a.interrupt(&Failure{Rank: -1, Code: codeStalled, text: hint.Textf("stopped before the time limit")})
	a.forgoRestart()
}

// onAbandoned ends a job whose output has lost its reader, as a pipeline expects. Ranks that are
// stopping already are left alone: Ctrl-C ends tee at once, while they still save a checkpoint.
func (a *attempt) onAbandoned() {
	a.interrupt(stoppedBy(syscall.SIGPIPE))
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

// checkStall fails the attempt if no rank has printed for the stall timeout. It counts ticks, so that
// the time for which the job is suspended is left out.
func (a *attempt) checkStall() {
	a.quiet += waiting.TickInterval
	for _, r := range a.ranks {
		if written := r.lastUsed().written(); written.After(a.lastOutput) {
			a.lastOutput, a.quiet = written, 0
		}
	}
	if a.verdict == nil && a.StallTimeout > 0 && a.quiet >= a.StallTimeout {
		a.fail(a.stalled())
	}
}
