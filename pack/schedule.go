package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
	"github.com/lockstep/lockstep/internal/random"
)

// mixingIdle is the waiting, in thousandths, that is accepted to keep lengths mixed in a round.
const mixingIdle = 6

// A schedule puts the copies of patterns in order. Each Ranks batches are a round.
type schedule struct {
	problem
	patterns []pattern
	batches  []int32 // indices into patterns
}

// schedule decides everything but which item of a kind goes where. The tight packing sets
// the number of steps.
func (p problem) schedule(tight []pattern, rng random.Source) (*schedule, error) {
	if p.DropLast {
		if p, tight = p.dropLast(tight, &rng); len(tight) == 0 {
			return nil, errNoStep
		}
	}
	batches := p.steps(countBatches(tight)) * p.batchesPerStep()
	if !p.affords(batches) {
		return nil, errTooCostly
	}

	var s *schedule
	if p.Layout == LayoutPadded {
		s = p.padRounds(batches, &rng)
	} else {
		s = p.packRounds(tight, batches, &rng)
	}
	shuffleBlocks(&rng, s.batches, p.Ranks)
	s.growSmallSteps()
	s.levelRanks()
	return s, nil
}

// packRounds packs the items into so many batches, and makes rounds of those of like cost.
func (p problem) packRounds(tight []pattern, batches int, rng *random.Source) *schedule {
	// LPT makes batches most alike, but may not fit. It also takes as long as the
	// tight packing did, and adds little where that is huge.
	const hugeSlots = 1 << 21
	if countSlots(tight) < hugeSlots {
		if s := p.byLPT(batches, rng); s != nil {
			return s
		}
	}
	patterns := p.spread(tight, batches, rng)
	p.remix(patterns, rng)
	return p.balance(patterns, rng)
}

// byLPT returns a schedule of so many batches by LPT, or nil if the items do not fit.
func (p problem) byLPT(batches int, rng *random.Source) *schedule {
	var d lpt

	// Where batches hold many items and none is huge, evening out the attention term evens out
	// tokens too. Steps are then balanced for any hidden size and any kernel.
	const manyItems, maxIdle = 8, 2 // in a batch; in thousandths
	if p.Cost.Square+p.Cost.Windowed > 0 && p.items() >= manyItems*batches &&
		d.distribute(p, batches, p.roughlyLongestFirst(rng), p.bySquares) {
		s := p.arrange(d.patterns(), 0, rng)
		if ideal := p.total().cost / int64(p.Ranks); s.time(1)-ideal <= perMille(ideal, maxIdle) {
			return s
		}
	}

	if !d.distribute(p, batches, p.roughlyLongestFirst(rng), byCost) {
		return nil
	}
	return p.balance(d.patterns(), rng)
}

// balance makes rounds of batches, giving up a little time to keep them mixed.
func (p problem) balance(patterns []pattern, rng *random.Source) *schedule {
	idle := int64(mixingIdle)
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

// shuffleBlocks permutes the consecutive blocks of the given size that make up s.
func shuffleBlocks(r *random.Source, s []int32, size int) {
	for i := len(s)/size - 1; i > 0; i-- {
		a, b := s[i*size:][:size], s[r.Below(i+1)*size:][:size]
		for k := range a {
			a[k], b[k] = b[k], a[k]
		}
	}
}
