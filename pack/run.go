package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// A run is the packing problem of some consecutive items of a queue, on one round's batches.
// Each item is a kind of its own. A run keeps its memory from one use to the next.
type run struct {
	problem
	lpt
	sorted []int64 // of each kind: the queue's kind in the high half, the position in the low
	order  []int32
	sizes  scale
}

// open takes in the items at positions [low, high).
func (r *run) open(q *queue, low, high int) {
	r.Options, r.sizes, r.sorted, r.kinds, r.order = q.Options, q.sizes, r.sorted[:0], r.kinds[:0], r.order[:0]
	for i := low; i < high; i++ {
		r.sorted = append(r.sorted, int64(q.kindOf[i])<<32|int64(i))
	}
	slices.Sort(r.sorted)
	for k, both := range r.sorted {
		r.kinds = append(r.kinds, kind{load: q.kinds[both>>32].load, count: 1})
		r.order = append(r.order, int32(len(r.sorted)-1-k))
	}
}

func (r *run) position(k int32) int { return int(int32(r.sorted[k])) }

// only leaves out the open items that lie outside [low, high).
func (r *run) only(low, high int) *run {
	for k := range r.kinds {
		r.kinds[k].count = 0
		if i := r.position(int32(k)); low <= i && i < high {
			r.kinds[k].count = 1
		}
	}
	return r
}

func (r *run) distributes(weigh weight) bool { return r.distribute(r.problem, r.Ranks, r.order, weigh) }

// fitsRound reports whether the items fit one batch on each rank. If so, any part of them does.
func (r *run) fitsRound() bool {
	if r.Layout == LayoutPadded {
		return r.stack().count(anyCost) <= r.Ranks
	}
	if r.hasOversize() {
		return r.fitsCut()
	}
	return r.distributes(byTokens)
}

// firstFit returns a first-fit-decreasing packing, or nil if that takes too many batches.
func (r *run) firstFit() []pattern {
	if patterns := r.fill(firstFitDecreasing); len(patterns) <= r.Ranks {
		return patterns
	}
	return nil
}

// round shares the items at [low, high) among one balanced batch for each rank. The patterns
// that it returns list positions in the queue in place of kinds.
func (r *run) round(q *queue, low, high int) []pattern {
	var patterns []pattern
	rng := random.Source(low)
	if q.Layout == LayoutPadded {
		patterns = r.pad(q, low, high)
	} else {
		patterns = r.pack(q, low, high, &rng)
	}
	random.Shuffle(&rng, patterns) // or one rank would always get the longest sample

	for _, b := range patterns {
		for j, k := range b.kinds {
			b.kinds[j] = int32(r.position(k))
		}
		slices.Sort(b.kinds)
	}
	return patterns
}

func (r *run) pad(q *queue, low, high int) []pattern {
	r.open(q, low, high)
	patterns := r.levelRectangles(r.Ranks)
	for last := len(patterns) - 1; patterns[last].copies > 1; { // only filler has copies
		detach(&patterns, last)
	}
	return patterns
}

func (r *run) pack(q *queue, low, high int, rng *random.Source) []pattern {
	// First fit is not monotone: a run that lost its end to the next may pack only with
	// that end put back. It is then taken out of the packing.
	var patterns []pattern
	for end := high; patterns == nil; end++ {
		if r.open(q, low, min(end, len(q.items))); end > len(q.items) || r.hasOversize() || !q.mayFit(r.total()) {
			r.open(q, low, high)
			return r.heaped()
		}
		if r.distributes(byCost) || r.distributes(byTokens) {
			patterns = r.patterns()
		} else {
			patterns = r.firstFit()
		}
	}
	r.only(low, high)
	for i := range patterns {
		for j, k := range slices.Backward(patterns[i].kinds) {
			if r.position(k) >= high {
				r.remove(&patterns[i], j)
			}
		}
	}

	if len(patterns) < r.Ranks || slices.ContainsFunc(patterns, func(b pattern) bool { return len(b.kinds) == 0 }) {
		patterns = r.spread(patterns, r.Ranks, rng) // which leaves no pattern with copies
	}
	if !r.boundToBeCut() {
		r.even(patterns, ints.Indices(r.Ranks), evenWork*(high-low))
	}
	return patterns
}
