package offload

import (
	"slices"
	"sort"
)

// An extent is the bytes [low, high) of the arena.
type extent struct{ low, high int64 }

// extents is a set of bytes, as ascending extents that do not touch.
type extents []extent

// above returns the index of the first extent that ends above an offset.
func (s extents) above(offset int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].high > offset })
}

// blocker returns the lowest extent that overlaps e.
func (s extents) blocker(e extent) (extent, bool) {
	if i := s.above(e.low); i < len(s) && s[i].low < e.high && e.low < e.high {
		return s[i], true
	}
	return extent{}, false
}

func (s *extents) add(e extent) {
	if e.low == e.high {
		return
	}
	i := s.above(e.low - 1)
	j := i
	for ; j < len(*s) && (*s)[j].low <= e.high; j++ {
		e = extent{min(e.low, (*s)[j].low), max(e.high, (*s)[j].high)}
	}
	*s = slices.Replace(*s, i, j, e)
}

// remove takes out an extent that lies wholly in the set.
func (s *extents) remove(e extent) {
	if e.low == e.high {
		return
	}
	i := s.above(e.low)
	rest := []extent{{(*s)[i].low, e.low}, {e.high, (*s)[i].high}}
	*s = slices.Replace(*s, i, i+1, slices.DeleteFunc(rest, func(e extent) bool { return e.low == e.high })...)
}

// An arena records which bytes are taken at which steps. It is a segment tree over the steps.
// Neighbouring stays merge into one extent, so a well-packed arena is quick to search.
type arena struct {
	steps     int
	always    []extents // by node, the bytes taken at all of its steps and not recorded higher up
	sometimes []extents // by node, those and all that are recorded below it
	obstacles []extents // scratch
}

func newArena(steps int) *arena {
	nodes := 2 * leavesFor(steps)
	return &arena{steps: steps, always: make([]extents, nodes), sometimes: make([]extents, nodes)}
}

// visit calls f on the highest nodes that lie within an arc, and on their ancestors.
func (a *arena) visit(during arc, f func(node int, within bool)) {
	if during.length == a.steps {
		f(1, true)
		return
	}
	var descend func(node, from, to, low, high int)
	descend = func(node, from, to, low, high int) {
		if max(from, low) >= min(to, high) {
			return
		}
		within := low <= from && to <= high
		if f(node, within); !within {
			descend(2*node, from, (from+to)/2, low, high)
			descend(2*node+1, (from+to)/2, to, low, high)
		}
	}
	for _, run := range during.runs(a.steps) {
		descend(1, 0, len(a.always)/2, run.low, run.high)
	}
}

func (a *arena) take(during arc, e extent) {
	a.visit(during, func(node int, within bool) {
		a.sometimes[node].add(e)
		if within {
			a.always[node].add(e)
		}
	})
}

// maxHops bounds the search for a hole, and so keeps the work near-linear in a fragmented arena.
const maxHops = 256

// lowest returns the lowest offset at which size bytes are free throughout an arc or, failing
// that within maxHops, the offset above everything. The result need not be within the budget.
func (a *arena) lowest(during arc, size int64) (offset int64) {
	var top int64
	a.obstacles = a.obstacles[:0]
	a.visit(during, func(node int, within bool) {
		taken := a.always[node]
		if within {
			taken = a.sometimes[node]
		}
		if len(taken) > 0 {
			a.obstacles, top = append(a.obstacles, taken), max(top, taken[len(taken)-1].high)
		}
	})
	for hops, moved := 0, true; moved; {
		moved = false
		for i, taken := range a.obstacles {
			for ; len(taken) > 0 && taken[0].low < offset+size; taken = taken[1:] {
				if taken[0].high > offset {
					offset, moved = taken[0].high, true
					hops++
				} else {
					taken = taken[taken.above(offset)-1:]
				}
				if hops > maxHops {
					return top
				}
			}
			a.obstacles[i] = taken
		}
	}
	return offset
}
