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

	// A fresh deal makes batches most alike, but may not fit. It also takes as long as the
	// tight packing did, and adds little where that is huge.
	const hugeSlots = 1 << 21
	var s *schedule
	if countSlots(tight) < hugeSlots {
		s = p.dealAfresh(batches, &rng)
	}
	if s == nil {
		patterns := p.spread(tight, batches, &rng)
		p.remix(patterns, &rng)
		s = p.balance(patterns, &rng)
	}
	shuffleBlocks(&rng, s.batches, p.Ranks)
	s.feedRunts()
	s.levelRanks()
	return s
}

// dealAfresh returns a schedule of so many dealt batches, or nil if the deal does not fit.
func (p problem) dealAfresh(batches int, rng *random) *schedule {
	var d dealer

	// Where batches hold many items and none is huge, evening out the attention term evens out
	// tokens too. Steps are then balanced for any hidden size and any kernel.
	const manyItems, maxIdle = 8, 2 // in a batch; in thousandths
	if p.Attention == AttentionQuadratic && p.items() >= manyItems*batches &&
		d.deal(p, batches, p.roughlyLongestFirst(rng), p.bySquares) {
		s := p.arrange(d.patterns(), 0, rng)
		if ideal := p.total().cost / int64(p.Ranks); s.time(1)-ideal <= perMille(ideal, maxIdle) {
			return s
		}
	}

	if !d.deal(p, batches, p.roughlyLongestFirst(rng), byCost) {
		return nil
	}
	return p.balance(d.patterns(), rng)
}

// balance makes rounds of batches, giving up a little time to keep them mixed.
func (p problem) balance(patterns []pattern, rng *random) *schedule {
	idle := int64(6) // thousandths
	if p.items() >= 16*countBatches(patterns) {
		idle = 1 // a batch of so many items is a mix in itself
	}
	s := p.arrange(patterns, idle, rng)
	s.polish()
	return s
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
