package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/parallel"
	"github.com/lockstep/lockstep/internal/random"
)

// arrange groups batches of like cost into rounds, costliest first.
//
// Sorting alone would balance best, but would give rounds of only long or only short
// samples to save next to nothing. So the sorted rounds are joined into bands, each as long
// as it can be while its mean cost is within idle thousandths of its greatest, and batches are shuffled
// within their band.
func (p problem) arrange(patterns []pattern, idle int64, rng *random.Source) *schedule {
	sorted, copies := make([]keyed, len(patterns)), make([]int32, len(patterns))
	for i, b := range patterns {
		sorted[i] = keyed{-b.cost, i}
	}
	slices.SortFunc(sorted, keyed.compare)
	for i, b := range sorted {
		copies[i] = int32(patterns[b.value].copies)
	}
	starts := runningSum(copies) // of each pattern, among the sorted batches
	s := &schedule{p, patterns, make([]int32, int(starts[len(sorted)]))}

	// A large band is scattered over piles that can be shuffled in cache.
	type pile struct {
		batches       []int32
		first, stride int // among the sorted batches
	}
	var piles []pile
	free := s.batches
	for _, band := range p.bands(sorted, copies, idle) {
		n := ints.CeilDiv(band.High-band.Low, cached)
		for first := band.Low; first < band.Low+n; first++ {
			size := ints.CeilDiv(band.High-first, n)
			piles, free = append(piles, pile{free[:size], first, n}), free[size:]
		}
	}
	seed := random.Source(rng.Next())
	parallel.Each(parallel.Split(len(piles), 4), func(_ int, span parallel.Span) {
		for _, pile := range piles[span.Low:span.High] {
			at, _ := slices.BinarySearch(starts[1:], int32(pile.first))
			for i := range pile.batches {
				for int(starts[at+1]) <= pile.first+i*pile.stride {
					at++
				}
				pile.batches[i] = int32(sorted[at].value)
			}
			own := seed.Fork(uint64(pile.first))
			random.Shuffle(&own, pile.batches)
		}
	})
	return s
}

// bands cuts batches into bands. They are given as patterns under their negated costs, sorted.
func (p problem) bands(sorted []keyed, copies []int32, idle int64) []parallel.Span {
	var (
		bands  []parallel.Span
		floor  int64 // the least that the last band's mean cost may be
		credit int64 // by how much its costs exceed that in all
		at     int   // the next batch is a copy of sorted[at],
		used   int   // of which so many are taken
	)
	for low := 0; at < len(sorted); low += p.Ranks {
		top, sum := -sorted[at].key, int64(0)
		for need := p.Ranks; need > 0; {
			n := min(need, int(copies[at])-used)
			need, sum = need-n, sum-int64(n)*sorted[at].key
			if used += n; used == int(copies[at]) {
				at, used = at+1, 0
			}
		}
		if credit += sum - floor*int64(p.Ranks); credit < 0 || low == 0 {
			floor = top - perMille(top, idle)
			credit = sum - floor*int64(p.Ranks)
			bands = append(bands, parallel.Span{Low: low})
		}
		bands[len(bands)-1].High = low + p.Ranks
	}
	return bands
}
