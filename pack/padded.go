package pack

import (
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// padRounds cuts the items into so many rectangles, and makes rounds of those of like cost.
func (p problem) padRounds(batches int, rng *random.Source) *schedule {
	patterns := p.levelRectangles(batches)
	if p.steps(batches) > 1 { // or all samples meet in one step, whatever their batches
		p.remixRectangles(patterns, rng)
	}
	return p.arrange(patterns, mixingIdle, rng)
}

// levelRectangles cuts the items into exactly so many rectangles, widest first. They must fit
// that many. A batch stays empty only if no other has two items.
//
// Spare batches buy a ceiling on a rectangle's cost, the lowest under which the items still
// fit. For one round of plain samples, no division has a cheaper costliest batch. One ceiling
// would leave the last batches with the scraps, so it is lowered again as the stack shrinks.
func (p problem) levelRectangles(batches int) (patterns []pattern) {
	const share = 4 // a quarter of the batches left are cut under each ceiling
	s, ceiling := p.stack(), int64(maxEpochCost)
	for batches > 0 && s.height > 0 {
		ceiling = s.lower(ceiling, batches)
		n := ints.CeilDiv(batches, share)
		if batches > p.Ranks {
			n = ints.CeilDiv(n, p.Ranks) * p.Ranks
		}
		for rest := batches - n; batches > rest && s.height > 0; {
			size, copies := s.next(ceiling)
			spare := max(0, s.height-batches) // items beyond one for each batch
			if size = min(size, spare+1); size > 1 {
				copies = min(copies, spare/(size-1))
			}
			copies = min(copies, batches-rest)
			patterns, batches = s.cut(patterns, size, copies), batches-copies
		}
	}
	if batches > 0 {
		patterns = append(patterns, pattern{copies: batches})
	}
	return patterns
}

// lower returns the lowest ceiling under which the items left fit so many batches, given one
// under which they do.
func (s *stack) lower(ceiling int64, batches int) int64 {
	fits := func(ceiling int) bool { return s.count(int64(ceiling)) <= batches }
	if !fits(int(ceiling) - 1) {
		return ceiling
	}
	return int64(sort.Search(int(ceiling)-1, fits))
}

// remixRectangles gives rare lengths new batch-mates. From the narrowest rectangle up, each
// draws its items at random from its own and the next wider ones, as far as the budget lets it
// widen. What it leaves behind is narrower than what it took, and so fits the other's place.
func (p problem) remixRectangles(patterns []pattern, rng *random.Source) {
	// A rectangle draws from as many items as 8 like it hold, and widens by at most a 64th.
	// On the benchmarks' length sets that leaves padding at about 1% or less.
	const reach, widening = 8, 64
	var (
		singles []*pattern
		sorted  []int32
	)
	for i := range slices.Backward(patterns) {
		if b := &patterns[i]; b.copies == 1 && len(b.kinds) > 0 {
			slices.Reverse(b.kinds)
			singles, sorted = append(singles, b), append(sorted, b.kinds...)
		}
	}

	pool := slices.Clone(sorted)
	for _, b := range singles {
		n := len(b.kinds)
		widest := p.kinds[sorted[n-1]]
		extra := widest.row().tokens / widening
		if widest.count == 1 {
			extra = max(extra, 1) // or short lengths that occur once would never move
		}
		width := min(widest.row().tokens+extra, int64(p.MaxTokens)/b.samples)
		choices := sort.Search(min(reach*n, len(sorted)), func(i int) bool { return p.kinds[sorted[i]].row().tokens > width })
		for i := range n {
			if j := i + rng.Below(choices-i); p.kinds[pool[i]].samples == p.kinds[pool[j]].samples {
				pool[i], pool[j] = pool[j], pool[i]
			}
		}
		*b = p.rectangle(pool[:n:n], 1)
		pool, sorted = pool[n:], sorted[n:]
	}
}
