package waiting

// maxMissedReports is how many ticks may pass without a report before a rank counts as unresponsive. On a
// busy machine, one or two reports can be late.
const maxMissedReports = 3

// A rank is what the watcher knows about one process.
type rank struct {
	node             string
	hasReported      bool
	last             report // the latest report
	ticksSinceReport int
	arrived          map[string]int64 // by group, the sequence number of the last collective that it has called

	partialReport []byte // the start of a report whose end has yet to arrive
	stackDump     []byte // what the rank has written to StackPipe

	exit             string // how the process has ended, in words, or "" while it runs
	secondaryFailure bool
}

func (r *rank) hasExited() bool { return r.exit != "" }

// exitedInOrder reports whether the process has ended after a final report. All of its calls are then known.
func (r *rank) exitedInOrder() bool { return r.hasExited() && r.last.Final }

func (r *rank) isUnresponsive() bool {
	return !r.hasExited() && r.hasReported && !r.last.Final && r.ticksSinceReport > maxMissedReports
}

// blockingCall returns the oldest call that the rank was waiting in at its last report. It prefers a
// collective to a send or a receive.
func (r *rank) blockingCall() (oldest call, found bool) {
	if r.isUnresponsive() || r.last.Final {
		return oldest, false
	}
	for _, c := range r.last.Pending {
		if c.Seconds > 0 && (!found || oldest.P2P && !c.P2P || oldest.P2P == c.P2P && c.Seconds > oldest.Seconds) {
			oldest, found = c, true
		}
	}
	return oldest, found
}

func (r *rank) isWaiting() bool {
	_, blocked := r.blockingCall()
	return blocked && !r.hasExited()
}

// stack returns the rank's latest known stack. If the observer can no longer report, that is the stack
// which faulthandler has written.
func (r *rank) stack() stack {
	if r.isUnresponsive() || r.hasExited() && !r.last.Final {
		return parseStackDump(string(r.stackDump))
	}
	return r.last.Stack
}

func (r *rank) where() string { return r.stack().where(r.last.Directory) }
