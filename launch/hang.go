package launch

import (
	"cmp"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch/internal/waiting"
)

const (
	noticeAfter       = 2 * time.Minute  // a wait is reported
	noticeRaisedAfter = 10 * time.Second // the same, if a waiting rank has an exception to show
	dumpPatience      = time.Second      // for a silent rank's stack
)

// checkHang reports a long wait, once for each culprit and line, or ends the attempt over it.
func (a *attempt) checkHang() {
	rank, waited := a.watch.Tick()
	overdue := a.HangTimeout > 0 && waited >= a.HangTimeout
	patience := noticeAfter
	if a.watch.WaitsWithException() {
		patience = noticeRaisedAfter
	}
	if waited < patience {
		a.noticed = false
	}
	due := waited >= patience && !a.noticed
	someLeft := waited >= waiting.HopelessAfter && slices.ContainsFunc(a.ranks, hasEnded)
	if a.verdict != nil || a.echo != nil || !overdue && !due && !someLeft {
		return
	}
	switch d := a.watch.Diagnose(rank); {
	case overdue || d.Hopeless:
		f := a.explain(d, hint.Textf("ranks have waited for %v", waited))
		f.Code = codeStalled
		a.fail(hint.With(f, cmp.Or(d.Fix, "if the job is only slow there, raise {HangTimeout}")))
	case due:
		a.noticed = true
		f := a.explain(d, hint.Textf("warning: ranks have waited for %v", waited))
		if key := (culprit{f.Rank, f.Where}); !slices.Contains(a.reported, key) {
			a.reported = append(a.reported, key)
			a.console.Printf("%v%s", f, a.watch.Exceptions())
		}
	}
}

// warnOfUnwatched says once in a job why some of its process groups cannot be watched.
func (a *attempt) warnOfUnwatched() {
	for _, reason := range a.watch.Unwatched() {
		if !slices.Contains(a.warned, reason) {
			a.warned = append(a.warned, reason)
			a.console.Printf("warning: some process groups cannot be watched, because %s; stragglers there go unseen, and so do hangs outside torch.distributed's own functions", reason)
		}
	}
}

type culprit struct {
	rank  int
	where string
}

func hasEnded(r *rank) bool { return r.ended }

// explain asks the silent culprits for their stacks, and words a diagnosis.
func (a *attempt) explain(d *waiting.Diagnosis, event hint.Text) *Failure {
	for _, rank := range d.Silent {
		a.ranks[rank].signal(syscall.SIGURG)
	}
	if len(d.Silent) > 0 {
		time.Sleep(dumpPatience)
	}
	text, where := a.watch.Describe(d)
	f := &Failure{Rank: -1, Where: where, text: hint.Textf("%s: %s", event, text)}
	if len(d.Culprits) > 0 {
		f.Rank = d.Culprits[0]
	}
	return f
}

// blameBehind is for an echo that no failure has followed. Its cause is a rank that is behind,
// or that left without complaint.
func (a *attempt) blameBehind(echo *rank) error {
	exit, _ := errors.AsType[*cluster.ExitError](echo.err)
	if d := a.watch.Diagnose(echo.global); len(d.Culprits) > 0 {
		f := a.explain(d, hint.Textf("%v failed in a collective", echo.place))
		f.Code = exit.Code
		f.quote("the error output of the rank that failed ends:", echo.stderr.lines(3))
		return f
	}
	left := slices.DeleteFunc(slices.Clone(a.ranks), func(r *rank) bool { return !r.ended || r.err != nil })
	if len(left) == 0 || 2*len(left) > len(a.ranks) {
		return a.blame(echo)
	}
	f := &Failure{Rank: left[0].global, Code: exit.Code, text: hint.Textf("%v left early, with status 0, and %v failed without it", left[0].place, echo.place)}
	f.quote("the error output of the rank that failed ends:", echo.stderr.lines(3))
	return f
}

// blame words a rank's failure with the line that it was on.
func (a *attempt) blame(r *rank) error {
	err := blame(r, a.watch.Where(r.global))
	if f, _ := errors.AsType[*Failure](err); f.Rank < 0 {
		f.lost = r
	}
	return err
}

// ending says how a rank ended.
func ending(r *rank) string {
	exit, _ := errors.AsType[*cluster.ExitError](r.err)
	if r.err == nil {
		return "exited with status 0"
	}
	return cmp.Or(exit, &cluster.ExitError{Reason: "was lost with its node"}).Reason
}

// stalled prefers to say who the ranks wait for, if they do.
func (a *attempt) stalled() error {
	if rank, waited := a.watch.Tick(); waited > 0 {
		f := a.explain(a.watch.Diagnose(rank), hint.Textf("no rank has printed for %v", a.StallTimeout))
		f.Code = codeStalled
		return hint.With(f, "if the job is only slow there, raise {StallTimeout}")
	}
	return stalled(a.ranks, a.StallTimeout)
}
