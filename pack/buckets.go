package pack

import (
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
	"github.com/lockstep/lockstep/internal/random"
)

const (
	cached = 1 << 15 // numbers that can be shuffled without leaving the processor's cache
	block  = 1 << 11 // numbers that stay in its first level from one loop to the next
)

// buckets hold the items of each kind in random order. Kind k starts at items[starts[k]].
type buckets struct{ items, starts []int32 }

// fillBuckets sorts the items by kind and shuffles each kind.
//
// Shuffling a large kind in place would miss the cache at every swap. So the counting sort
// scatters it at random over small bins, and each bin is shuffled. That is as uniform
// (Rao, 1961; Sandelius, 1962).
func fillBuckets(c *histogram, rng random.Source) buckets {
	// Bin 0 is for items that are left out, so that the loops below have no branch.
	type bucket struct{ firstBin, mask int32 }
	byKind, bins := make([]bucket, len(c.kinds)+1), int32(1)
	for k, kind := range c.kinds {
		n := int32(1) << bits.Len(uint(kind.count/cached))
		byKind[k+1], bins = bucket{bins, n - 1}, bins+n
	}
	byKey := make([]bucket, len(c.table))
	for key, k := range c.table {
		byKey[key] = byKind[k+1]
	}
	// inBlocks calls f with the bins of a few items at a time. Short loops with one job
	// each let the processor overlap their cache misses.
	inBlocks := func(span parallel.Span, f func(first int, bins []int32)) {
		buffer := make([]int32, block)
		for first := span.Low; first < span.High; first += block {
			bins := buffer[:min(block, span.High-first)]
			for i, key := range c.keys[first:][:len(bins)] {
				s := byKey[min(int(key), len(byKey)-1)]
				bins[i] = s.firstBin + int32(rng.At(first+i))&s.mask
			}
			f(first, bins)
		}
	}

	spans := parallel.Split(len(c.keys), max(grain, int(bins)))
	cursors := parallel.Map(spans, func(span parallel.Span) []int32 {
		counts := make([]int32, bins)
		inBlocks(span, func(_ int, bins []int32) {
			for _, bin := range bins {
				counts[bin]++
			}
		})
		return counts
	})
	sizes := make([]int32, bins)
	for _, counts := range cursors {
		for bin, n := range counts {
			sizes[bin] += n
		}
	}
	starts := runningSum(sizes)
	countsToCursors(cursors, starts[:bins])

	items := make([]int32, len(c.keys))
	parallel.Each(spans, func(n int, span parallel.Span) {
		inBlocks(span, func(first int, bins []int32) {
			advance(bins, cursors[n])
			for i, place := range bins {
				items[place] = int32(first + i)
			}
		})
	})
	parallel.Each(parallel.Split(len(items), grain), func(_ int, span parallel.Span) {
		bin, _ := slices.BinarySearch(starts, int32(span.Low))
		for ; int(starts[bin]) < span.High; bin++ {
			own := rng.Fork(uint64(bin))
			random.Shuffle(&own, items[starts[bin]:starts[bin+1]])
		}
	})

	s := buckets{items: items}
	for _, bucket := range byKind[1:] {
		s.starts = append(s.starts, starts[bucket.firstBin])
	}
	return s
}

// countsToCursors lets threads use several sequences at once as if they took turns. It is
// given how much of each sequence each thread uses, and replaces that by where it starts.
func countsToCursors(threads [][]int32, starts []int32) {
	next := slices.Clone(starts)
	for _, counts := range threads {
		for i, n := range counts {
			counts[i], next[i] = next[i], next[i]+n
		}
	}
}

// advance replaces each of a list of sequences by that sequence's cursor, which it moves on.
func advance(sequences, cursors []int32) {
	for i, s := range sequences {
		sequences[i] = cursors[s]
		cursors[s]++
	}
}
