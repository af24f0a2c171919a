package waiting

import "math"

const (
	// reportsDueWithin is how long after one rank's report of a pause the other ranks' reports are
	// awaited, in microseconds.
	reportsDueWithin = 3_000_000
	// maxPauses is how many of a rank's latest pauses are kept.
	maxPauses = 64
)

// A span is a start and an end, in microseconds.
type span [2]int64

// spans are in order, and do not overlap.
type spans []span

// within returns how much of the time between from and to the spans cover.
func (s spans) within(from, to int64) (covered int64) {
	for _, each := range s {
		covered += max(min(each[1], to)-max(each[0], from), 0)
	}
	return covered
}

func (s spans) intersect(other spans) (both spans) {
	for len(s) > 0 && len(other) > 0 {
		if from, to := max(s[0][0], other[0][0]), min(s[0][1], other[0][1]); from < to {
			both = append(both, span{from, to})
		}
		if s[0][1] < other[0][1] {
			s = s[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// pause records that a rank was suspended. The ledger then holds back finished collectives until
// the other ranks have had time to report whether they were suspended too.
func (l *ledger) pause(rank int, during span, now int64) {
	a := &l.accounts[rank]
	a.pauses = append(a.pauses[max(len(a.pauses)+1-maxPauses, 0):], during)
	if l.holdUntil == 0 {
		l.holdUntil = now + reportsDueWithin
	}
}

// jobTime converts the launcher's time to a clock that stands still while the whole job is suspended.
func (l *ledger) jobTime(t int64) int64 { return t - l.suspended.within(math.MinInt64, t) }

// settleHeld records the times at which every running rank was suspended, and then settles the
// collectives that were held back.
func (w *Watch) settleHeld() {
	l := &w.ledger
	if l.holdUntil == 0 {
		return
	}
	common := spans{{0, math.MaxInt64}}
	if n := len(l.suspended); n > 0 {
		common[0][0] = l.suspended[n-1][1]
	}
	for i, r := range w.ranks {
		pauses := l.accounts[i].pauses
		if r.last.Final || r.ending != "" {
			pauses = append(pauses, span{r.last.Sent + l.offsets[r.node], math.MaxInt64})
		}
		if r.heard {
			common = common.intersect(pauses)
		}
	}
	for _, each := range common {
		if each[1] < math.MaxInt64 { // or all ranks have ended
			l.suspended = append(l.suspended, each)
		}
	}
	for _, arrivals := range l.held {
		l.settle(arrivals)
	}
	l.held, l.holdUntil = nil, 0
}
