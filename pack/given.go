package pack

import (
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/parallel"
)

// evenWork is how many items the evening of one run may look at, for each that it holds.
const evenWork = 16

// planGiven cuts the items, in their order, into runs that each make a round.
//
// Each run is at least as long as the LPT rule can pack. That rule is monotone: it packs
// any part of a run that it packs whole. So by induction these runs end no earlier than
// those of any sampler that cuts by LPT, and there are no more of them. Cutting rectangles
// from a stack is monotone too.
func planGiven(c *histogram) (*epoch, error) {
	q := queue{problem: c.problem}
	for item, key := range c.keys {
		if k := c.kindOf(key); k != none {
			q.items, q.kindOf = append(q.items, int32(item)), append(q.kindOf, k)
		}
	}
	if q.oversize = q.hasOversize(); q.oversize {
		q.sizes = q.scale(int64(q.capacity()))
	}
	cuts := q.cut()
	if q.DropLast {
		if cuts = q.dropLast(cuts); len(cuts) == 1 {
			return nil, errNoStep
		}
	} else {
		cuts = q.evenTail(cuts)
	}
	if !q.affords((len(cuts) - 1) * q.Ranks) {
		return nil, errTooCostly
	}
	return q.balance(cuts), nil
}

// A queue holds the items to be planned, in their given order.
type queue struct {
	problem
	items  []int32
	kindOf []int32 // parallel to items

	oversize bool  // whether any item is
	sizes    scale // for the rounds that have one
}

func (q *queue) load(low, high int) (sum load) {
	for _, k := range q.kindOf[low:high] {
		sum = sum.plus(q.kinds[k].load)
	}
	return sum
}

// mayFit reports whether a load is within the budget of a whole round.
func (q *queue) mayFit(l load) bool {
	return l.tokens <= int64(q.Ranks*q.MaxTokens) && l.samples <= int64(q.Ranks*q.MaxSamples)
}

// cut makes each run as long as it can. Run i is [cuts[i], cuts[i+1]).
func (q *queue) cut() []int {
	cuts := []int{0}
	var r run
	for low := 0; low < len(q.items); low = cuts[len(cuts)-1] {
		if high, ok := q.oversizeRun(low); ok {
			cuts = append(cuts, high)
			continue
		}
		limit := low
		for sum := (load{}); limit < len(q.items); limit++ {
			item := q.load(limit, limit+1)
			if sum = sum.plus(item); !q.mayFit(sum) || item.tokens > int64(q.MaxTokens) {
				break
			}
		}
		r.open(q, low, limit)
		high := limit - gallop(limit-low, func(n int) bool { return r.only(low, limit-n).fitsRound() })
		if q.Layout == LayoutPacked && q.load(high, limit).tokens > int64(q.Ranks*q.MaxTokens)/100 {
			high += gallop(limit-high, func(n int) bool { return r.only(low, high+n+1).firstFit() == nil })
		}
		cuts = append(cuts, high)
	}
	return cuts
}

// gallop is sort.Search for an answer that is probably small.
func gallop(n int, found func(int) bool) int {
	low := 0
	for probe := 0; probe < n; low, probe = probe+1, 2*probe+1 {
		if found(probe) {
			n = probe
			break
		}
	}
	return low + sort.Search(n-low, func(i int) bool { return found(low + i) })
}

// dropLast keeps the whole steps. The last run is whole unless its shortest item could be assigned
// once more.
func (q *queue) dropLast(cuts []int) []int {
	runs := len(cuts) - 1
	var last run
	last.open(q, cuts[runs-1], cuts[runs])
	if last.kinds[0].count++; last.fitsRound() {
		runs--
	}
	runs -= runs % q.Accum
	q.kinds = slices.Clone(q.kinds)
	for _, k := range q.kindOf[cuts[runs]:] {
		q.kinds[k].count--
	}
	return cuts[:runs+1]
}

// evenTail adds runs up to a whole step, then moves the last cuts earlier until each run has
// an item for every rank and, where that fits, nearly the mean number of tokens.
func (q *queue) evenTail(cuts []int) []int {
	n, runs := len(q.items), ints.CeilDiv(len(cuts)-1, q.Accum)*q.Accum
	for len(cuts) <= runs {
		cuts = append(cuts, n)
	}
	fewest := q.Ranks // items in a run, which always fit
	if q.oversize {
		fewest = 1
	}
	if n < runs*fewest {
		for i := range cuts {
			cuts[i] = i * n / runs
		}
		return cuts
	}
	var r run
	for i, left := runs-1, q.total().tokens; i > 0; i-- {
		high, mean := cuts[i+1], left/int64(i+1) // of this run and those before, which must not starve
		low := min(cuts[i], high-fewest)
		wish := low
		for tokens := q.load(low, high).tokens; tokens < mean-mean/8 && wish > i*fewest; wish-- {
			tokens += q.load(wish-1, wish).tokens
		}
		r.open(q, wish, high)
		low = wish + gallop(low-wish, func(n int) bool { return r.only(wish+n, high).fitsRound() })
		if low == cuts[i] {
			break
		}
		cuts[i], left = low, left-q.load(low, high).tokens
	}
	return cuts
}

// balance packs each run into a round of like costs.
func (q *queue) balance(cuts []int) *epoch {
	runs := len(cuts) - 1
	s := &schedule{q.problem, make([]pattern, runs*q.Ranks), ints.Indices(runs * q.Ranks)}
	parallel.Each(parallel.Split(runs, 64), func(_ int, span parallel.Span) {
		var r run
		for i := span.Low; i < span.High; i++ {
			copy(s.patterns[i*q.Ranks:], r.round(q, cuts[i], cuts[i+1]))
		}
	})
	s.levelRanks()

	e := &epoch{problem: q.problem, offsets: []int32{0}, time: s.time(q.Accum)}
	for _, b := range s.batches {
		for _, i := range s.patterns[b].kinds {
			e.items, e.lengths = append(e.items, q.items[i]), append(e.lengths, int32(q.kinds[q.kindOf[i]].length))
		}
		e.offsets = append(e.offsets, int32(len(e.items)))
	}
	return e
}
