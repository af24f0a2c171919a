package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
	"github.com/lockstep/lockstep/internal/random"
)

// nearBound is the gap to the lower bound, as one part in so many steps, at which the
// search stops.
const nearBound = 5000

// fewestBatches returns the packing that sets the number of steps. It does not depend on
// seed, epoch or cost.
func (p problem) fewestBatches() []pattern {
	if p.Layout == LayoutPadded {
		return p.fullRectangles()
	}
	bound := p.steps(p.minBatches())
	best := p.fill(usualStyle)
	steps := func() int { return p.steps(countBatches(best)) }
	settled := func() bool { return steps() <= bound+bound/nearBound }
	if settled() {
		return best
	}

	// First-fit decreasing mixes lengths worst, so it comes last and wins no tie.
	styles := append(slices.Clone(tightStyles), firstFitDecreasing)
	for _, other := range parallel.Map(styles, p.fill) {
		if p.steps(countBatches(other)) < steps() {
			best = other
		}
	}

	// Filling one batch at a time cannot see that a cap on samples will bind later on.
	// LPT, which fills all batches at once, does.
	var d lpt
	order := p.longestFirst()
	for low, try := bound, steps()-1; !settled() && try >= low; try = (low + steps() - 1) / 2 {
		if d.distribute(p, try*p.batchesPerStep(), order, byTokens) {
			best = d.patterns()
		} else {
			low = try + 1
		}
	}
	return slices.DeleteFunc(best, func(b pattern) bool { return len(b.kinds) == 0 })
}

// dropLast removes the batches beyond the last whole step. They are chosen at random, so
// that no length is always left out. It returns the problem of the items that remain.
func (p problem) dropLast(patterns []pattern, rng *random.Source) (problem, []pattern) {
	p.kinds = slices.Clone(p.kinds)
	batches := make([]kind, len(patterns))
	for i, b := range patterns {
		batches[i].count = b.copies
	}
	kept := newRemaining(batches)
	for range kept.size % p.batchesPerStep() {
		i := kept.nth(rng.Below(kept.size))
		kept.take(i, 1)
		patterns[i].copies--
		for _, k := range patterns[i].kinds {
			p.kinds[k].count--
		}
	}
	return p, slices.DeleteFunc(patterns, func(b pattern) bool { return b.copies == 0 })
}
