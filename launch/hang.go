package launch

import (
	"cmp"
	"slices"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch/internal/waiting"
)

const (
	// warnOfWaitAfter is how long a rank may wait in one call before the launcher prints a warning. It
	// is long, because ranks routinely wait while one of them saves a checkpoint or evaluates.
	warnOfWaitAfter = 2 * time.Minute
	// warnOfExceptionAfter replaces it if a waiting rank is handling an exception, which is rarely routine.
	warnOfExceptionAfter = 10 * time.Second
	// stackDumpTimeout is how long an unresponsive rank has to send its stack after SIGURG.
	stackDumpTimeout = time.Second
	// quotedSecondaryLines is how many lines of a secondary failure are quoted. The error itself is
	// enough, because the traceback is not that of the cause.
	quotedSecondaryLines = 3
)

// A culprit is a rank that others wait for, and the line of code that it is on.
type culprit struct {
	rank  int
	where string
}

// checkForHang is called at each tick. It fails the attempt if a rank has waited for the hang timeout, or
// waits for a rank that has exited. Of any other long wait it warns, once for each culprit.
func (a *attempt) checkForHang() {
	waiter, waited := a.watcher.Tick()
	warnAfter := warnOfWaitAfter
	if a.watcher.WaitsWithException() {
		warnAfter = warnOfExceptionAfter
	}
	if waited < warnAfter {
		a.waitDiagnosed = false
	}
	timedOut := a.job.HangTimeout > 0 && waited >= a.job.HangTimeout
	warningDue := waited >= warnAfter && !a.waitDiagnosed
	mayNeedExitedRank := waited >= waiting.ExitedRankTimeout && slices.ContainsFunc(a.world.ranks, func(r *rank) bool { return r.ended })
	if a.isStopping() || a.firstSecondary != nil || !timedOut && !warningDue && !mayNeedExitedRank {
		return
	}
	switch d := a.watcher.Diagnose(waiter); {
	case timedOut || d.NeedsExitedRank:
		f := a.describeDiagnosis(d, hint.Textf("ranks have waited for %v", waited))
		f.Code = timeoutExitCode
		a.fail(hint.With(f, cmp.Or(d.Fix, "if the job is only slow there, raise {HangTimeout}")))
	case warningDue:
		a.waitDiagnosed = true
		f := a.describeDiagnosis(d, hint.Textf("warning: ranks have waited for %v", waited))
		if c := (culprit{f.Rank, f.Where}); !a.reportedCulprits[c] {
			a.reportedCulprits[c] = true
			a.console.Printf("%v%s", f, a.watcher.DescribeExceptions())
		}
	}
}

// checkForStall is called at each tick, and fails the attempt if no rank has printed for the stall timeout.
// It counts ticks instead of reading the clock, so that time for which the job is suspended does not count.
func (a *attempt) checkForStall() {
	a.quietFor += waiting.TickInterval
	for _, r := range a.world.ranks {
		if written := r.lastUsedStream().lastWrite(); written.After(a.lastOutput) {
			a.lastOutput, a.quietFor = written, 0
		}
	}
	if !a.isStopping() && a.job.StallTimeout > 0 && a.quietFor >= a.job.StallTimeout {
		a.fail(a.explainStall())
	}
}

// explainStall says which rank the others are waiting for. If no rank is waiting, it lists each rank's last line.
func (a *attempt) explainStall() error {
	if waiter, waited := a.watcher.Tick(); waited > 0 {
		f := a.describeDiagnosis(a.watcher.Diagnose(waiter), hint.Textf("no rank has printed for %v", a.job.StallTimeout))
		f.Code = timeoutExitCode
		return hint.With(f, "if the job is only slow there, raise {StallTimeout}")
	}
	return stallFailure(a.world.ranks, a.job.StallTimeout)
}

// explainSecondaryFailure is called when a rank has had a secondary failure, and no other rank has failed
// in time to explain it. It blames the ranks that had not reached the failed collective. If there are none,
// it blames a rank that exited early with status 0, and as a last resort the failed rank itself.
func (a *attempt) explainSecondaryFailure(failed *rank) error {
	var f *Failure
	succeeded := slices.DeleteFunc(slices.Clone(a.world.ranks), func(r *rank) bool { return !r.ended || r.err != nil })
	switch d := a.watcher.Diagnose(failed.globalRank); {
	case len(d.Culprits) > 0:
		f = a.describeDiagnosis(d, hint.Textf("%v failed in a collective", failed.position))
	case len(succeeded) > 0 && 2*len(succeeded) <= len(a.world.ranks): // If most ranks have succeeded, they were not early.
		early := succeeded[0]
		f = &Failure{Rank: early.globalRank, text: hint.Textf("%v left early, with status 0, and %v failed without it", early.position, failed.position)}
	default:
		return rankFailure(failed, a.watcher.Where(failed.globalRank))
	}
	f.Code = failed.exitError().Code
	f.quote("the error output of the rank that failed ends:", failed.stderr.lines(quotedSecondaryLines))
	return f
}

// describeDiagnosis returns a failure that states the event and then the diagnosis. It first asks the
// unresponsive culprits for their stacks. The caller sets the failure's exit code.
func (a *attempt) describeDiagnosis(d *waiting.Diagnosis, event hint.Text) *Failure {
	for _, number := range d.Unresponsive {
		a.world.ranks[number].signal(syscall.SIGURG)
	}
	if len(d.Unresponsive) > 0 {
		time.Sleep(stackDumpTimeout)
	}
	text, where := a.watcher.Describe(d)
	f := &Failure{Rank: -1, Where: where, text: hint.Textf("%s: %s", event, text)}
	if len(d.Culprits) > 0 {
		f.Rank = d.Culprits[0]
	}
	return f
}

// warnOfUnwatchedGroups prints each reason why some process groups cannot be watched, once in a job.
func (a *attempt) warnOfUnwatchedGroups() {
	for _, reason := range a.watcher.UnwatchedReasons() {
		if !a.warnedBefore[reason] {
			a.warnedBefore[reason] = true
			a.console.Printf("warning: some process groups cannot be watched, because %s; stragglers there go unseen, and so do hangs outside torch.distributed's own functions", reason)
		}
	}
}
