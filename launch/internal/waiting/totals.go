package waiting

import (
	"cmp"
	"maps"
	"slices"
)

// SignificantShare is the share of a job's time for which one rank must delay the others to be called the slowest.
const SignificantShare = 0.05

// The causes of waiting that the timings of a PackedLoader can show.
const (
	CauseLoading = "loading" // the slowest rank waited longer for its batches
	CauseBatches = "batches" // some ranks had more work in their batches
	CauseMachine = "machine" // the slowest rank took longer for the same work
)

// Totals sum up the waiting in an attempt so far. They leave out start-up, and any time for which the whole
// job was suspended.
type Totals struct {
	Seconds    float64 // the time that the totals cover
	BinSeconds float64 // the time that each entry of a timeline covers
	Ranks      []RankTotals
	Slowest    int    // the rank that the others keep waiting for, or -1
	Cause      string // one of the causes above, or "" if it is not known
}

// RankTotals sum up the waiting of one rank.
type RankTotals struct {
	WaitedSeconds  float64
	AwaitedSeconds float64 // the sum of the other ranks' waits for this rank
	WaitedFor      int     // the rank that this rank waited for most, or -1
	Timeline       []uint8 // for each bin of time, the percentage that this rank waited
}

func seconds(microseconds int64) float64 { return float64(microseconds) / 1e6 }

// Totals adds up the waiting so far.
func (w *Watcher) Totals() Totals {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.countDeferred()
	c := &w.counter
	length := max(c.end-c.start, 0)
	t := Totals{Seconds: seconds(length), BinSeconds: seconds(c.binWidth), Slowest: c.slowest()}
	for _, r := range c.ranks {
		totals := RankTotals{WaitedSeconds: seconds(r.waited), WaitedFor: -1}
		if len(r.waitedFor) > 0 {
			totals.WaitedFor = slices.MaxFunc(slices.Sorted(maps.Keys(r.waitedFor)), func(i, j int) int { return cmp.Compare(r.waitedFor[i], r.waitedFor[j]) })
		}
		for bin := int64(0); r.collectives > 0 && bin < maxBins && bin*c.binWidth < length; bin++ {
			width := min(c.binWidth, length-bin*c.binWidth) // The last bin may be shorter.
			totals.Timeline = append(totals.Timeline, uint8(min(100, max(0, 100*r.bins[bin]/width))))
		}
		t.Ranks = append(t.Ranks, totals)
	}
	for _, r := range c.ranks {
		for rank, waited := range r.waitedFor {
			t.Ranks[rank].AwaitedSeconds += seconds(waited)
		}
	}
	t.Cause = w.findCause(t)
	return t
}

// slowest returns the rank that the others keep waiting for, or -1 if no rank stands out.
//
// A rank may arrive last only because it had to wait in another group. So among the ranks that cause
// significant delay, the slowest is the one that itself waits least. It must also wait less than half as
// long as any other rank that causes at least half of a significant delay.
func (c *waitCounter) slowest() int {
	significant := int64(SignificantShare * float64(c.end-c.start))
	slowest := -1
	for i, r := range c.ranks {
		if r.recurringDelay() > significant && (slowest < 0 || r.waited < c.ranks[slowest].waited) {
			slowest = i
		}
	}
	if slowest < 0 {
		return -1
	}
	for i, r := range c.ranks {
		if i != slowest && r.recurringDelay() > significant/2 && r.waited < 2*c.ranks[slowest].waited+significant/2 {
			return -1
		}
	}
	return slowest
}

// findCause uses the ranks' PackedLoader timings to name a cause that explains at least half of the waiting.
// If neither loading nor uneven batches do, it blames the slowest rank's machine. But it names no cause
// if the time outside the loader's steps could explain the waiting, because nothing is known of that time.
func (w *Watcher) findCause(t Totals) string {
	// These are means over the ranks other than the slowest.
	var count, waited, loading float64
	var typical *loaderTotals
	for i, r := range w.ranks {
		if loader := r.last.Loader; loader != nil && loader.MeanCost > 0 && i != t.Slowest {
			typical = loader
			count++
			waited += t.Ranks[i].WaitedSeconds
			loading += loader.LoadingSeconds
		}
	}
	if typical == nil {
		return ""
	}
	waited, loading = waited/count, loading/count
	outsideSteps := max(t.Seconds-typical.StepSeconds, 0)
	computing := max(t.Seconds-outsideSteps-waited-loading, 0)

	if t.Slowest < 0 {
		if waited > SignificantShare*t.Seconds && computing*(typical.MaxCost/typical.MeanCost-1) > waited/2 {
			return CauseBatches
		}
		return ""
	}
	extraWait := waited - t.Ranks[t.Slowest].WaitedSeconds
	switch slow := w.ranks[t.Slowest].last.Loader; {
	case slow == nil:
		return ""
	case slow.LoadingSeconds-loading > extraWait/2:
		return CauseLoading
	case computing*(slow.OwnCost/typical.OwnCost-1) > extraWait/2:
		return CauseBatches
	case outsideSteps > extraWait/2:
		return ""
	}
	return CauseMachine
}
