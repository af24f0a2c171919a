package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/heap"
	"github.com/lockstep/lockstep/internal/parallel"
)

// levelRanks gives each round's costliest batch to the rank that has done least in the
// step so far. Under gradient accumulation, ranks need only finish the step together.
func (s *schedule) levelRanks() {
	if s.Accum == 1 {
		return
	}
	size := s.batchesPerStep()
	parallel.Each(parallel.Split(len(s.batches)/size, grain/size), func(_ int, span parallel.Span) {
		ranks, batches := make([]keyed, s.Ranks), make([]keyed, s.Ranks)
		for step := range slices.Chunk(s.batches[span.Low*size:span.High*size], size) {
			for rank, b := range step[:s.Ranks] {
				ranks[rank] = keyed{s.patterns[b].cost, rank}
			}
			for round := range slices.Chunk(step[s.Ranks:], s.Ranks) {
				for i, b := range round {
					batches[i] = keyed{-s.patterns[b].cost, int(b)}
				}
				slices.SortFunc(ranks, keyed.compare)
				slices.SortFunc(batches, keyed.compare)
				for i, b := range batches {
					round[ranks[i].value] = int32(b.value)
					ranks[i].key -= b.key
				}
			}
		}
	})
}

// growSmallSteps lifts each step that has under half the mean tokens, by trading its lightest
// batches for the heaviest of other steps. That costs time, but an optimizer step on a few
// tokens is mostly noise.
func (s *schedule) growSmallSteps() {
	size := s.batchesPerStep()
	steps := len(s.batches) / size
	floor := s.total().tokens / int64(2*steps)
	byTokens := func(a, b pattern) int { return cmp.Compare(a.tokens, b.tokens) }
	if size == 1 || slices.MinFunc(s.patterns, byTokens).tokens*int64(size) >= floor {
		return
	}

	tokens := func(b int32) int64 { return s.patterns[b].tokens }
	step := func(i int) []int32 { return s.batches[i*size:][:size] }
	sums := make([]int64, steps)
	var donors heap.Heap // richest first
	for i := range sums {
		sums[i] = s.sum(step(i)).tokens
	}
	if slices.Min(sums) >= floor {
		return
	}
	for i, sum := range sums {
		if sum > floor {
			donors.Push(-sum, i)
		}
	}
	for small := range sums {
		for sums[small] < floor && len(donors) > 0 {
			donor := donors.Value()
			light := extreme(step(small), func(b int32) int64 { return -tokens(b) })
			heavy := extreme(step(donor), tokens)
			gain := tokens(*heavy) - tokens(*light)
			if gain <= 0 {
				break
			}
			if sums[donor]-gain < floor {
				donors.Pop()
				continue
			}
			*light, *heavy = *heavy, *light
			sums[small], sums[donor] = sums[small]+gain, sums[donor]-gain
			donors.Raise(-sums[donor])
		}
	}
}
