package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/hugepage"
	"github.com/lockstep/lockstep/internal/parallel"
)

// shelves hold the items of each kind in random order. Kind k starts at items[starts[k]].
type shelves struct{ items, starts []int32 }

// shelve is a parallel counting sort by kind, then a shuffle of each kind.
func shelve(c *census, rng random) shelves {
	counts := make([]int32, len(c.kinds))
	for k := range c.kinds {
		counts[k] = int32(c.kinds[k].count)
	}
	s := shelves{hugepage.Make(c.items()), runningSum(counts)}

	spans := parallel.Split(len(c.keys), max(grain, len(c.kinds)))
	cursors := cursorsFor(spans, s.starts, func(span parallel.Span, counts []int32) {
		for _, key := range c.keys[span.Low:span.High] {
			if k := c.kindOf(key); k != none {
				counts[k]++
			}
		}
	})
	parallel.Each(spans, func(i int, span parallel.Span) {
		next, items := cursors[i], s.items
		for j, key := range c.keys[span.Low:span.High] {
			if k := c.kindOf(key); k != none {
				items[next[k]] = int32(span.Low + j)
				next[k]++
			}
		}
	})

	parallel.Each(parallel.Split(len(s.items), grain), func(_ int, span parallel.Span) {
		k, _ := slices.BinarySearch(s.starts, int32(span.Low))
		for ; int(s.starts[k]) < span.High; k++ {
			own := rng.fork(uint64(k))
			shuffle(&own, s.items[s.starts[k]:s.starts[k+1]])
		}
	})
	return s
}

// cursorsFor lets spans use several sequences at once as if they ran in turn. Given where
// the sequences start, and a function that counts how much of each a span uses, it returns
// where each span starts in each.
func cursorsFor(spans []parallel.Span, starts []int32, count func(parallel.Span, []int32)) [][]int32 {
	cursors := parallel.Map(spans[:len(spans)-1], func(span parallel.Span) []int32 {
		counts := make([]int32, len(starts))
		count(span, counts)
		return counts
	})
	cursors = slices.Insert(cursors, 0, slices.Clone(starts))
	for i := 1; i < len(cursors); i++ {
		for k := range cursors[i] {
			cursors[i][k] += cursors[i-1][k]
		}
	}
	return cursors
}

// assign turns a schedule into batches of items, taking each kind's from its shelf in turn.
func (s *schedule) assign(from shelves) *epoch {
	// One flat list of all patterns' kinds keeps the loop below in cache.
	sizes, fillers := make([]int32, len(s.patterns)), 0
	var kinds []int32
	for i, b := range s.patterns {
		sizes[i], kinds = int32(len(b.kinds)), append(kinds, b.kinds...)
		if len(b.kinds) == 0 {
			fillers += b.copies
		}
	}
	first := runningSum(sizes)
	e := &epoch{
		problem: s.problem,
		items:   hugepage.Make(s.items() + fillers),
		offsets: hugepage.Make(len(s.batches) + 1),
		time:    s.time(s.Accum),
	}

	output := len(s.kinds) // the cursor after those of the kinds is the one into e.items
	starts := append(from.starts[:output:output], 0)
	spans := parallel.Split(len(s.batches), max(grain/8, len(s.patterns)/4))
	cursors := cursorsFor(spans, starts, func(span parallel.Span, counts []int32) {
		uses := make([]int32, len(s.patterns))
		for _, b := range s.batches[span.Low:span.High] {
			uses[b]++
		}
		for b, n := range uses {
			for _, k := range s.patterns[b].kinds {
				counts[k] += n
			}
			counts[output] += n * max(sizes[b], 1)
		}
	})
	filler := make([][]int32, len(spans))
	parallel.Each(spans, func(i int, span parallel.Span) {
		next, at, items := cursors[i], cursors[i][output], e.items
		for b := span.Low; b < span.High; b++ {
			batch := kinds[first[s.batches[b]]:first[s.batches[b]+1]]
			for _, k := range batch {
				items[at] = from.items[next[k]]
				next[k]++
				at++
			}
			if len(batch) == 0 {
				items[at], filler[i] = from.items[0], append(filler[i], int32(b))
				at++
			}
			e.offsets[b+1] = at
		}
	})
	e.filler = slices.Concat(filler...)
	return e
}
