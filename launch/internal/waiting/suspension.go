package waiting

import "math"

const (
	// suspensionReportDelay is how long after one rank has reported a suspension the other ranks may take to
	// report theirs, in microseconds. It is the time of three reports.
	suspensionReportDelay = 3_000_000
	// maxSuspensions is how many of a rank's latest suspensions are kept. Older ones no longer matter,
	// because the collectives of their time have been counted.
	maxSuspensions = 64
)

// A span is a start and an end, in microseconds.
type span [2]int64

func (s span) start() int64 { return s[0] }
func (s span) end() int64   { return s[1] }

// spans is a list of spans that are in order and do not overlap.
type spans []span

// overlap returns how much of the time between from and to the spans cover.
func (s spans) overlap(from, to int64) (covered int64) {
	for _, each := range s {
		covered += max(min(each.end(), to)-max(each.start(), from), 0)
	}
	return covered
}

// intersect returns the times that both lists cover.
func (s spans) intersect(other spans) (both spans) {
	for len(s) > 0 && len(other) > 0 {
		if from, to := max(s[0].start(), other[0].start()), min(s[0].end(), other[0].end()); from < to {
			both = append(both, span{from, to})
		}
		if s[0].end() < other[0].end() {
			s = s[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// addSuspension records that a rank was suspended. The counter then defers counting until the other ranks
// have had time to report whether they were suspended too.
func (c *waitCounter) addSuspension(rank int, suspension span, now int64) {
	r := &c.ranks[rank]
	r.suspensions = append(r.suspensions[max(len(r.suspensions)+1-maxSuspensions, 0):], suspension)
	if c.deferUntil == 0 {
		c.deferUntil = now + suspensionReportDelay
	}
}

// jobTime converts the launcher's time to job time, which stands still while the whole job is suspended.
func (c *waitCounter) jobTime(t int64) int64 { return t - c.jobSuspensions.overlap(math.MinInt64, t) }

// countDeferred records the times in which every running rank was suspended, and then counts the
// collectives that were deferred.
func (w *Watcher) countDeferred() {
	c := &w.counter
	if c.deferUntil == 0 {
		return
	}
	const forever = math.MaxInt64
	common := spans{{0, forever}}
	if n := len(c.jobSuspensions); n > 0 {
		common = spans{{c.jobSuspensions[n-1].end(), forever}}
	}
	for i, r := range w.ranks {
		notRunning := c.ranks[i].suspensions
		if r.last.Final || r.hasExited() {
			notRunning = append(notRunning, span{r.last.Sent + c.clockOffsets[r.node], forever})
		}
		if r.hasReported {
			common = common.intersect(notRunning)
		}
	}
	for _, each := range common {
		if each.end() < forever { // A span without an end is the time after all ranks have exited.
			c.jobSuspensions = append(c.jobSuspensions, each)
		}
	}
	for _, arrivals := range c.deferred {
		c.countCollective(arrivals)
	}
	c.deferred, c.deferUntil = nil, 0
}
