package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// A schedule puts the copies of patterns in order. Each Ranks batches are a round.
type schedule struct {
	problem
	patterns []pattern
	batches  []int32 // indices into patterns
}

// schedule decides everything but which item of a kind goes where.
func (p problem) schedule(rng random) *schedule {
	tight := p.fewestBatches()
	if p.DropLast {
		if p, tight = p.dropLast(tight, &rng); len(tight) == 0 {
			return nil
		}
	}
	batches := p.steps(countBatches(tight)) * p.batchesPerStep()

	s := p.balanceBothTerms(batches, &rng)
	if s == nil {
		s = p.arrange(p.vary(tight, batches, &rng), p.idleForMixing(batches), &rng)
		s.polish()
	}
	shuffleBlocks(&rng, s.batches, p.Ranks)
	s.feedRunts()
	s.levelRanks()
	return s
}

// balanceBothTerms deals by the attention term alone. Where batches hold many items and none
// is huge, that evens out tokens too, and steps are balanced for any hidden size and any
// kernel. It returns nil unless the result is also all but perfect in cost.
func (p problem) balanceBothTerms(batches int, rng *random) *schedule {
	const manyItems, maxIdle = 8, 2 // in a batch; in thousandths
	var d dealer
	if p.Attention == AttentionLinear || p.items() < manyItems*batches ||
		!d.deal(p, batches, p.roughlyLongestFirst(rng), p.bySquares) {
		return nil
	}
	s := p.arrange(d.patterns(), 0, rng)
	if ideal := p.total().cost / int64(p.Ranks); s.time(1)-ideal > perMille(ideal, maxIdle) {
		return nil
	}
	return s
}

// vary returns this epoch's packing into so many batches. A fresh deal makes them most alike,
// but may not fit. The tight packing always does, and is loosened and remixed.
func (p problem) vary(tight []pattern, batches int, rng *random) []pattern {
	var d dealer
	if d.deal(p, batches, p.roughlyLongestFirst(rng), byCost) {
		return d.patterns()
	}
	patterns := p.spread(tight, batches, rng)
	p.remix(patterns, rng)
	return patterns
}

// idleForMixing is the share of time, in thousandths, that may go to keeping steps mixed.
// A batch of very many items is a mix in itself, and needs little.
func (p problem) idleForMixing(batches int) int64 {
	if p.items() >= 16*batches {
		return 1
	}
	return 6
}

// sum returns the load of some batches.
func (s *schedule) sum(batches []int32) (sum load) {
	for _, b := range batches {
		sum = sum.plus(s.patterns[b].load)
	}
	return sum
}

// time is the time that the schedule takes if ranks wait after so many batches each.
func (s *schedule) time(accum int) (total int64) {
	costs := make([]int64, len(s.patterns))
	for i, b := range s.patterns {
		costs[i] = b.cost
	}
	size := accum * s.Ranks
	for _, part := range parallel.Map(parallel.Split(len(s.batches)/size, grain/size), func(span parallel.Span) (time int64) {
		for step := range slices.Chunk(s.batches[span.Low*size:span.High*size], size) {
			var slowest int64
			for rank := range s.Ranks {
				var cost int64
				for b := rank; b < size; b += s.Ranks {
					cost += costs[step[b]]
				}
				slowest = max(slowest, cost)
			}
			time += slowest
		}
		return time
	}) {
		total += part
	}
	return total
}
