package waiting

import (
	"cmp"
	"maps"
	"slices"
)

// Matters is the share of the time from which waiting is worth a word.
const Matters = 0.05

// A Tally is the waiting of an attempt so far, without its start-up and its suspensions.
type Tally struct {
	Seconds, BinSeconds float64
	Ranks               []RankTally
	Slowest             int    // or -1
	Cause               string // "loading", "batches" or "machine", if a PackedLoader tells
}

// A RankTally is one rank's.
type RankTally struct {
	Waited  float64
	Awaited float64 // the sum of the other ranks' waits for this rank
	For     int     // the rank that it waited for most, or -1
	Percent []uint8 // of each bin that it waited
}

func seconds(microseconds int64) float64 { return float64(microseconds) / 1e6 }

// Tally adds up the waiting.
func (w *Watch) Tally() Tally {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.settleHeld()
	l := &w.ledger
	length := max(l.end-l.start, 0)
	t := Tally{Seconds: seconds(length), BinSeconds: seconds(l.binWidth), Slowest: l.slowest()}
	for _, a := range l.accounts {
		r := RankTally{Waited: seconds(a.waited), For: -1}
		if len(a.forWhom) > 0 {
			r.For = slices.MaxFunc(slices.Sorted(maps.Keys(a.forWhom)), func(i, j int) int { return cmp.Compare(a.forWhom[i], a.forWhom[j]) })
		}
		for bin := int64(0); a.calls > 0 && bin < Bins && bin*l.binWidth < length; bin++ {
			r.Percent = append(r.Percent, uint8(min(100, max(0, 100*a.bins[bin]/min(l.binWidth, length-bin*l.binWidth)))))
		}
		t.Ranks = append(t.Ranks, r)
	}
	for _, a := range l.accounts {
		for rank, waited := range a.forWhom {
			t.Ranks[rank].Awaited += seconds(waited)
		}
	}
	t.Cause = w.cause(t)
	return t
}

// slowest returns the rank that the others keep waiting for, or -1. A rank can come last only
// because it has waited in another group, so it is the one of the late that itself waits least,
// and far less than any other.
func (l *ledger) slowest() int {
	enough := int64(Matters * float64(l.end-l.start))
	best := -1
	for i, a := range l.accounts {
		if a.caused-a.largest[0]-a.largest[1] > enough && (best < 0 || a.waited < l.accounts[best].waited) {
			best = i
		}
	}
	for i, a := range l.accounts {
		if best >= 0 && i != best && a.caused-a.largest[0]-a.largest[1] > enough/2 && a.waited < 2*l.accounts[best].waited+enough/2 {
			return -1
		}
	}
	return best
}

// cause names what explains at least half of the waiting, or else blames the machine, unless
// time outside the loader's steps could explain it: nothing is known of the work done then.
func (w *Watch) cause(t Tally) string {
	var loaders, waited, loading float64
	var some *Loader
	for i, r := range w.ranks {
		if r.last.Loader != nil && r.last.Loader.Mean > 0 && i != t.Slowest {
			some, loaders, waited, loading = r.last.Loader, loaders+1, waited+t.Ranks[i].Waited, loading+r.last.Loader.Seconds
		}
	}
	if some == nil {
		return ""
	}
	waited, loading = waited/loaders, loading/loaders
	outside := max(t.Seconds-some.Elapsed, 0)
	work := max(t.Seconds-outside-waited-loading, 0) // the time of a mean rank's batches
	if t.Slowest < 0 {
		if waited > Matters*t.Seconds && work*(some.Most/some.Mean-1) > waited/2 {
			return "batches"
		}
		return ""
	}
	switch own, lead := w.ranks[t.Slowest].last.Loader, waited-t.Ranks[t.Slowest].Waited; {
	case own == nil:
		return ""
	case own.Seconds-loading > lead/2:
		return "loading"
	case work*(own.Own/some.Own-1) > lead/2:
		return "batches"
	case outside > lead/2:
		return ""
	}
	return "machine"
}
