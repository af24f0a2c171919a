package pack

import (
	"github.com/lockstep/lockstep/internal/parallel"
)

// assign turns a schedule into batches of items, taking each kind's from its bucket in turn.
func (s *schedule) assign(from buckets) *epoch {
	// One flat list of all patterns' kinds keeps the main loop in cache.
	var kinds []int32
	sizes := make([]int32, len(s.patterns))
	for i, b := range s.patterns {
		sizes[i], kinds = int32(len(b.kinds)), append(kinds, b.kinds...)
	}
	first := runningSum(sizes)

	// Each thread has a cursor in every bucket, and a last one into the epoch.
	output := len(s.kinds)
	spans := parallel.Split(len(s.batches), max(block, len(s.patterns)/4))
	cursors := parallel.Map(spans, func(span parallel.Span) []int32 {
		counts, uses := make([]int32, output+1), make([]int32, len(s.patterns))
		for _, b := range s.batches[span.Low:span.High] {
			uses[b]++
		}
		for b, n := range uses {
			for _, k := range s.patterns[b].kinds {
				counts[k] += n
			}
			counts[output] += n * sizes[b]
		}
		return counts
	})
	countsToCursors(cursors, append(from.starts, 0))

	items, offsets := make([]int32, s.items()), make([]int32, len(s.batches)+1)
	parallel.Each(spans, func(n int, span parallel.Span) {
		at := cursors[n][output]
		for b := span.Low; b < span.High; {
			// Write a block of kinds, turn them into places in buckets, and those into items.
			start := at
			for ; b < span.High && at-start < block; b++ {
				at += int32(copy(items[at:], kinds[first[s.batches[b]]:first[s.batches[b]+1]]))
				offsets[b+1] = at
			}
			places := items[start:at]
			advance(places, cursors[n])
			for i, place := range places {
				places[i] = from.items[place]
			}
		}
	})

	// The buckets are spent, and their memory takes the lengths.
	lengths := from.items[:len(items)]
	for i, k := range kinds {
		kinds[i] = int32(s.kinds[k].length)
	}
	parallel.Each(spans, func(_ int, span parallel.Span) {
		for b := span.Low; b < span.High; b++ {
			copy(lengths[offsets[b]:], kinds[first[s.batches[b]]:first[s.batches[b]+1]])
		}
	})
	return &epoch{s.problem, items, lengths, offsets, s.time(s.Accum)}
}
