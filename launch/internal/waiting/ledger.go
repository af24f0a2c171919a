package waiting

import (
	"cmp"
	"maps"
	"slices"
)

// Bins is the most parts into which a rank's time is divided.
const Bins = 160

// recorderSize is how many operations a rank remembers. One that others have reported so long ago
// will not be reported by the rest.
const recorderSize = 2000

// An arrival is one rank's part in a collective, in microseconds. It has -1 for what is not known.
type arrival struct {
	rank   int
	called int64 // by the launcher's clock
	took   int64
	until  int64 // its next call
}

// A ledger adds up waiting. Its memory does not grow with the number of steps.
type ledger struct {
	offsets    map[string]int64 // of the nodes' clocks
	open       map[string]map[int64][]arrival
	accounts   []account
	start, end int64
	binWidth   int64

	suspended spans       // the times at which the whole job was; start, end and the bins leave them out
	held      [][]arrival // finished collectives that wait to be settled
	holdUntil int64       // or 0
}

type account struct {
	calls   int
	waited  int64
	forWhom map[int]int64
	caused  int64    // the others' mean wait, in the collectives that it came to last
	largest [2]int64 // parts of that, which may be a checkpoint or an evaluation
	bins    [Bins]int64
	pauses  spans // in which the rank was suspended
}

func newLedger(ranks int) ledger {
	return ledger{offsets: map[string]int64{}, open: map[string]map[int64][]arrival{}, accounts: make([]account, ranks), binWidth: 1000}
}

// clockOffset estimates what a node's clock lacks from how late its notes seem: the least is the
// one that was delayed least. The estimate creeps up, to follow a clock that drifts.
func (l *ledger) clockOffset(node string, lateness int64) int64 {
	const creep = 10
	if before, known := l.offsets[node]; known {
		lateness = min(lateness, before+creep)
	}
	l.offsets[node] = lateness
	return lateness
}

func (l *ledger) add(group string, members int, seq int64, a arrival) {
	if members < 2 {
		return
	}
	open := l.open[group]
	if open == nil {
		open = map[int64][]arrival{}
		l.open[group] = open
	}
	if n := len(open[seq]); n > 0 && open[seq][n-1].rank == a.rank { // NCCL records each part of a coalesced call
		return
	}
	if open[seq] = append(open[seq], a); len(open[seq]) == members {
		if l.holdUntil == 0 {
			l.settle(open[seq])
		} else {
			l.held = append(l.held, open[seq])
		}
		delete(open, seq)
	} else if len(open) > 4*recorderSize {
		maps.DeleteFunc(open, func(other int64, _ []arrival) bool { return other < seq-2*recorderSize || other > seq+recorderSize })
	}
}

// settle charges each rank's wait to the one that came last.
//
// A collective ends for all at once, so where durations are known, their differences are the
// waits, whatever the nodes' clocks say. A rank that made its next call meanwhile was not held up,
// and a rank does not wait while it is suspended.
func (l *ledger) settle(arrivals []arrival) {
	last := slices.MaxFunc(arrivals, func(a, b arrival) int { return cmp.Compare(a.called, b.called) })
	shortest := slices.MinFunc(arrivals, func(a, b arrival) int { return cmp.Compare(a.took, b.took) })
	if shortest.took >= 0 && last.took > 2*shortest.took+1000 {
		last = shortest
	}
	if l.start == 0 {
		l.start = l.jobTime(slices.MinFunc(arrivals, func(a, b arrival) int { return cmp.Compare(a.called, b.called) }).called)
	}
	end := l.jobTime(last.called)
	l.extend(end)

	var sum int64
	for _, a := range arrivals {
		wait := last.called - a.called
		if shortest.took >= 0 {
			wait = a.took - last.took
		}
		account := &l.accounts[a.rank]
		if account.calls++; wait <= 0 || 0 <= a.until && a.until < wait {
			continue
		}
		wait -= account.pauses.within(last.called-wait, last.called)
		if account.forWhom == nil {
			account.forWhom = map[int]int64{}
		}
		sum, account.waited = sum+wait, account.waited+wait
		account.forWhom[last.rank] += wait
		from, to := max(end-wait-l.start, 0), end-l.start
		for bin := from / l.binWidth; bin < Bins && bin*l.binWidth < to; bin++ {
			account.bins[bin] += min(to, (bin+1)*l.binWidth) - max(from, bin*l.binWidth)
		}
	}
	late, mean := &l.accounts[last.rank], sum/int64(len(arrivals)-1)
	late.caused += mean
	late.largest = [2]int64{max(late.largest[0], mean), max(late.largest[1], min(late.largest[0], mean))}
}

// extend merges the bins in pairs until they reach a time.
func (l *ledger) extend(to int64) {
	for l.end = max(l.end, to); (l.end-l.start)/l.binWidth >= Bins; l.binWidth *= 2 {
		for i := range l.accounts {
			var merged [Bins]int64
			for bin, waited := range l.accounts[i].bins {
				merged[bin/2] += waited
			}
			l.accounts[i].bins = merged
		}
	}
}
