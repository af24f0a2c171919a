package offload

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// boundWork is the number of reads and steps that the lower bound replays on a short trace.
const boundWork = 1 << 19

// lowerBound returns bytes that every plan loads in an iteration.
func (m *model) lowerBound() int64 { return max(m.pinningBound(), m.pagingBound()) }

// pinningBound counts one load for each tensor that is not pinned. The largest of those must fit
// beside the pinned ones, among which are all that are larger.
func (m *model) pinningBound() int64 {
	sizes := m.sortedSizes(func(t tensor) int64 { return t.bytes })
	var total int64
	for _, size := range sizes {
		total += size
	}
	if total <= m.Budget {
		return 0
	}
	// The smallest that could be the largest: it fits beside all that are larger.
	larger := total
	i := slices.IndexFunc(sizes, func(size int64) bool {
		larger -= size
		return larger+size <= m.Budget
	})
	return total - (m.Budget - sizes[i])
}

// pagingBound relaxes the problem.
//
// If any part of a tensor may stay, each byte is a page and Belady's rule is optimal from any
// state. Say that in k iterations it loads c bytes and ends up holding d bytes that it did not
// hold before. Those can save at most d later on, so no endless run averages below (c-d)/k.
// Once a state repeats d is zero, and this is the optimum of the linear programme. The earlier
// state is renewed at powers of two, as in Brent's cycle detection.
func (m *model) pagingBound() (bound int64) {
	tensors := make([]group, len(m.tensors))
	for i, t := range m.tensors {
		tensors[i] = group{bytes: t.bytes, size: t.bytes, reads: t.reads}
	}
	r := newProblem(m, tensors, 0).newReplay(PolicyBelady)
	r.divisible = true

	before, since := slices.Clone(r.held), 0
	for i := 1; i <= min(max(boundWork/(len(r.gaps)+m.steps()), 4), 2048); i++ {
		r.iterate()
		var gained int64
		for c, held := range r.held {
			gained += max(0, held-before[c])
		}
		bound = max(bound, ints.CeilDiv(r.loaded-gained, int64(i-since)))
		if slices.Equal(before, r.held) {
			break
		}
		if i&(i-1) == 0 {
			copy(before, r.held)
			since, r.loaded = i, 0
		}
	}
	return bound
}
