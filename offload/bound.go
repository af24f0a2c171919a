package offload

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// boundWork is the number of reads and steps that the lower bound replays on a short trace.
const boundWork = 1 << 19

// bounds are bytes that every plan loads, and bytes that every plan moves, in an iteration.
type bounds struct{ loaded, moved int64 }

func (m *model) lowerBounds() (least bounds) {
	tensors := make([]group, len(m.tensors))
	for i, t := range m.tensors {
		tensors[i] = group{bytes: t.bytes, size: t.bytes, reads: t.reads, accesses: t.accesses}
	}
	least.loaded = max(m.pinningBound(tensors), m.pagingBound(tensors))
	least.moved = least.loaded
	if m.writes {
		together := newProblem(m, tensors, 0).rentBound()
		for i, t := range tensors {
			tensors[i] = storesAsLoads(t)
		}
		stored := max(m.pinningBound(tensors), m.pagingBound(tensors))
		least.moved = max(least.loaded+stored, together)
	}
	return least
}

// storesAsLoads returns a tensor that needs a load wherever the given one needs a store.
//
// A version escapes its store only if it stays from its write to the last read that needs it.
// Without the reads in between, that time is one gap, and to drop that gap costs one load.
// A tensor that is never written still takes room when it is read, but all its gaps are dead.
func storesAsLoads(t group) group {
	if t.accesses == nil {
		t.accesses = slices.Repeat([]access{overwrite}, len(t.reads))
		return t
	}
	ends := group{bytes: t.bytes, size: t.size}
	for i, a := range t.accesses {
		if a != readOnly || t.accesses[(i+1)%len(t.reads)] == overwrite {
			ends.reads, ends.accesses = append(ends.reads, t.reads[i]), append(ends.accesses, a)
		}
	}
	return ends
}

// pinningBound counts one load for each tensor that is not pinned. The largest of those must fit
// beside the pinned ones, among which are all that are larger. A tensor that is overwritten is
// left out, because it may never need a load.
func (m *model) pinningBound(tensors []group) int64 {
	var sizes []int64
	var total int64
	for _, t := range tensors {
		if !slices.Contains(t.accesses, overwrite) {
			sizes, total = append(sizes, t.bytes), total+t.bytes
		}
	}
	slices.Sort(sizes)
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
func (m *model) pagingBound(tensors []group) (bound int64) {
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
