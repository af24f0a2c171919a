package launch

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/signals"
	"github.com/lockstep/lockstep/launch/internal/waiting"
)

const (
	// rootCauseTimeout is how long an attempt waits, after a secondary failure, for the failure that
	// caused it. A rank that has raised an exception closes its sockets first, and Python may then take
	// some seconds to exit.
	rootCauseTimeout = 5 * time.Second
	// announceStopAfter is how long ranks may take to stop after a failure before the launcher says that
	// it is waiting for them. Ranks that do not handle SIGTERM stop sooner, and cause no message.
	announceStopAfter = 2 * time.Second
)

// An attempt supervises one start of the ranks. A single goroutine handles each event in turn:
//
//	running ── a failure, a stall, a hang or a signal ──▶ stopping ── the grace period ──▶ killed
//	   └── a secondary failure ──▶ waiting for its cause ────▲
type attempt struct {
	job          Job
	world        *world
	nodes        nodeSet
	console      *label.Console
	signals      <-chan os.Signal
	timeLimit    *timeLimit
	warnedBefore map[string]bool // shared by all attempts of the job

	watcher   *waiting.Watcher
	killRanks context.CancelFunc
	lifetime  context.Context // ends when run returns, which releases the timers

	stopReason         error // nil while the attempt is running; otherwise it wraps a *Failure
	firstSecondary     *rank // the first rank that had a secondary failure
	gotSIGINT          bool
	checkpointDeadline time.Time // until when ranks may be saving a checkpoint after SIGUSR1 or SIGUSR2

	lastOutput time.Time     // when any rank last printed, as of the last tick
	quietFor   time.Duration // the time since then, counted in ticks

	waitDiagnosed    bool             // whether the current long wait has been diagnosed
	reportedCulprits map[culprit]bool // those that a warning has named

	// Each of these timers is nil unless it is running.
	rootCauseOverdue, graceOver <-chan struct{}
	announceStop                <-chan time.Time
}

// run starts all ranks, and returns when all have ended.
func (a *attempt) run(ctx context.Context) (*Summary, error) {
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	ranksCtx, killRanks := context.WithCancel(ctx)
	defer killRanks()
	var nodeNames []string
	for _, r := range a.world.ranks {
		nodeNames = append(nodeNames, r.worker.Node.Name)
	}
	a.lifetime, a.killRanks = lifetime, killRanks
	a.watcher, a.reportedCulprits = waiting.NewWatcher(nodeNames), map[culprit]bool{}

	ended, moreNodes := make(chan *rank), make(chan struct{}, 1)
	for _, r := range a.world.ranks {
		r.onPipeData = func(pipe string, data []byte) { a.watcher.Receive(r.globalRank, pipe, data) }
		go func() {
			r.err = a.nodes.runRank(ranksCtx, a.world, r)
			ended <- r
		}()
	}
	var lookingForNodes sync.WaitGroup
	lookingForNodes.Go(func() {
		if a.job.elastic() && a.world.nodeCount < a.job.Nodes && a.nodes.awaitMore(ranksCtx) {
			moreNodes <- struct{}{}
		}
	})
	a.handleEvents(ended, moreNodes)
	killRanks() // The ranks have ended, so this only ends the search for nodes.
	lookingForNodes.Wait()
	a.warnOfUnwatchedGroups()

	lostNode := slices.ContainsFunc(a.world.ranks, func(r *rank) bool { return isNodeLoss(r.err) })
	if cause := a.nodes.cancellation(ctx, lostNode); cause != nil {
		a.stopReason = &Failure{Rank: -1, Code: signals.ExitCode(syscall.SIGTERM), text: hint.Message(cause), noRestart: true}
	}
	summary := summarize(a.world, a.watcher.Totals(), a.stopReason)
	if ctx.Err() != nil {
		return summary, context.Cause(ctx)
	}
	return summary, a.stopReason
}

// handleEvents returns once all ranks have ended.
func (a *attempt) handleEvents(ended <-chan *rank, moreNodes <-chan struct{}) {
	outputClosed, tick := a.console.Abandoned(), suspendaware.After(a.lifetime, waiting.TickInterval)
	for running := len(a.world.ranks); running > 0; {
		select {
		case r := <-ended:
			running--
			a.onRankEnded(r)
		case signal := <-a.signals:
			a.onSignal(signals.Number(signal))
		case <-outputClosed:
			outputClosed = nil
			a.onOutputClosed()
		case <-a.rootCauseOverdue:
			a.fail(a.explainSecondaryFailure(a.firstSecondary))
		case <-tick:
			tick = suspendaware.After(a.lifetime, waiting.TickInterval)
			a.warnOfUnwatchedGroups()
			a.checkForHang()
			a.checkForStall()
		case d := <-a.nodes.departures():
			a.interrupt(&Failure{Rank: -1, Code: signals.ExitCode(d.Signal), text: hint.Textf("the launcher on %s was %s", d.NodeName, signals.StoppedBy(d.Signal))})
		case <-moreNodes:
			a.interrupt(&Failure{Rank: -1, Code: 1, text: hint.Textf("stopping for more nodes to join"), forMoreNodes: true})
		case <-a.timeLimit.timer:
			a.onTimeLimit()
		case <-a.announceStop:
			a.console.Printf("stopping after a failure: waiting up to %v for %s to stop", a.job.Grace, countRanks(running))
		case <-a.graceOver:
			a.graceOver = nil
			a.console.Printf("warning: killing %s that did not stop within the grace period of %v", countRanks(running), a.job.Grace)
			a.killRanks()
		}
	}
	if !a.isStopping() && a.firstSecondary != nil {
		a.fail(a.explainSecondaryFailure(a.firstSecondary))
	}
}

func (a *attempt) isStopping() bool { return a.stopReason != nil }

func (a *attempt) onRankEnded(r *rank) {
	r.ended = true
	secondary := hadSecondaryFailure(r)
	a.watcher.RecordExit(r.globalRank, r.describeExit(), secondary)
	if exit := r.exitError(); exit != nil && !a.isStopping() {
		if signal, ok := signals.AwaitOwnCopy(exit.Code, a.signals); ok {
			a.onSignal(signal)
		}
	}
	switch {
	case r.err == nil || a.isStopping():
	case !secondary:
		a.fail(rankFailure(r, a.watcher.Where(r.globalRank)))
	case a.firstSecondary == nil:
		a.firstSecondary, a.rootCauseOverdue = r, suspendaware.After(a.lifetime, rootCauseTimeout)
	}
}

// fail stops the ranks because of a failure.
//
// A rank that exits with an error soon after SIGUSR1 or SIGUSR2 has probably saved a checkpoint and left
// on purpose. The other ranks then get no signal, so that they can finish saving, and the job does not restart.
func (a *attempt) fail(err error) {
	timeToSave := time.Until(a.checkpointDeadline)
	if failure, _ := errors.AsType[*Failure](err); timeToSave > 0 && failure.Rank >= 0 {
		failure.noRestart = true
		a.beginStopping(err, timeToSave)
	} else {
		a.beginStopping(err, a.job.Grace)
		a.terminateRanks()
	}
	a.announceStop = time.After(announceStopAfter)
}

// interrupt stops the ranks for a reason that is not their fault, unless they are stopping already.
func (a *attempt) interrupt(reason error) {
	if !a.isStopping() {
		a.beginStopping(reason, a.job.Grace)
		a.terminateRanks()
	}
}

// beginStopping records why the attempt ends, and starts the grace period. It adds to the reason the
// exceptions that ranks are still handling, because the ranks will be stopped before they print those.
func (a *attempt) beginStopping(reason error, grace time.Duration) {
	if failure, ok := errors.AsType[*Failure](reason); ok {
		failure.text = append(failure.text, a.watcher.DescribeExceptions()...)
	}
	a.stopReason, a.graceOver, a.rootCauseOverdue = reason, suspendaware.After(a.lifetime, grace), nil
}

// terminateRanks sends SIGTERM. It also sends SIGCONT, because a suspended rank could not act on
// SIGTERM, and would use up the whole grace period.
func (a *attempt) terminateRanks() {
	a.signalRanks(syscall.SIGTERM)
	a.signalRanks(syscall.SIGCONT)
}

func (a *attempt) signalRanks(signal syscall.Signal) {
	for _, r := range a.world.ranks {
		r.signal(signal)
	}
}

func (a *attempt) onSignal(signal syscall.Signal) {
	switch {
	case signals.IsUserDefined(signal):
		a.console.Printf("passing on %s", unix.SignalName(signal))
		a.checkpointDeadline = time.Now().Add(a.job.Grace)
	case signal == syscall.SIGINT && a.gotSIGINT:
		a.console.Printf("killing the ranks, on a second SIGINT")
		a.killRanks()
		return
	case !a.isStopping():
		a.console.Printf("passing on %s; the ranks have %v to stop", unix.SignalName(signal), a.job.Grace)
		a.beginStopping(stoppedBy(signal), a.job.Grace)
	default:
		a.preventRestart()
	}
	a.gotSIGINT = a.gotSIGINT || signal == syscall.SIGINT
	a.signalRanks(signal)
}

// onTimeLimit stops the job so that it can be queued again, unless the time limit has moved.
func (a *attempt) onTimeLimit() {
	if a.timeLimit.confirm(a.lifetime) {
		a.interrupt(&Failure{Rank: -1, Code: timeoutExitCode, text: hint.Textf("stopped before the time limit")})
		a.preventRestart()
	}
}

// onOutputClosed ends a job whose output has lost its reader, as a shell's pipeline expects. Ranks that
// are stopping already get no further signal: Ctrl-C ends tee at once, while the ranks may still be saving.
func (a *attempt) onOutputClosed() {
	a.interrupt(stoppedBy(syscall.SIGPIPE))
	a.preventRestart()
}

// preventRestart makes an attempt that is stopping the job's last.
func (a *attempt) preventRestart() {
	failure, _ := errors.AsType[*Failure](a.stopReason)
	failure.noRestart = true
}
