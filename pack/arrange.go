package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/hugepage"
	"github.com/lockstep/lockstep/internal/parallel"
)

// Shares of time, in parts per thousand.
const (
	bandIdle = 6 // what a band may lose to waiting, for the sake of mixing
	evenIdle = 2 // what a deal by squares may lose to waiting
)

// A schedule puts the copies of patterns in order. Each Ranks batches are a round.
type schedule struct {
	problem
	patterns []pattern
	batches  []int32 // indices into patterns
}

// dealEvenly returns a schedule of dealt batches, or nil if the budget is too tight to deal.
// A deal makes batches alike, so they are both well mixed and well balanced.
func (p problem) dealEvenly(batches int, rng *random) *schedule {
	const roomy = 8 // items a batch
	var d dealer
	order := p.roughlyLongestFirst(rng)

	// Where batches hold many items, evening out the attention term evens out tokens too.
	// Steps are then balanced on both, and so for any hidden size and any kernel.
	if p.Attention == AttentionQuadratic && p.items() >= roomy*batches && d.deal(p, batches, order, p.bySquares) {
		s := p.arrange(d.patterns(), 0, rng)
		if ideal := p.total().cost / int64(p.Ranks); s.roundsTime()-ideal <= perMille(ideal, evenIdle) {
			return s
		}
	}
	if !d.deal(p, batches, order, byCost) {
		return nil
	}
	s := p.arrange(d.patterns(), bandIdle, rng)
	s.polish()
	return s
}

// arrange groups batches of like cost into rounds, costliest first.
//
// Sorting alone would balance best, but would give rounds of only long or only short
// samples to save next to nothing. So the sorted rounds are joined into bands, each as long
// as it can be while its mean cost is within idle of its greatest, and batches are shuffled
// within their band.
func (p problem) arrange(patterns []pattern, idle int64, rng *random) *schedule {
	sorted, copies := make([]keyed, len(patterns)), make([]int32, len(patterns))
	for i, b := range patterns {
		sorted[i] = keyed{-b.cost, i}
	}
	slices.SortFunc(sorted, keyed.compare)
	for i, b := range sorted {
		copies[i] = int32(patterns[b.value].copies)
	}
	starts := runningSum(copies) // of each pattern, among the sorted batches
	s := &schedule{p, patterns, hugepage.Make(int(starts[len(sorted)]))}

	// A large band is dealt into piles that can be shuffled in cache.
	type pile struct {
		batches       []int32
		first, stride int // among the sorted batches
	}
	var piles []pile
	free := s.batches
	for _, band := range p.bands(sorted, copies, idle) {
		n := ceilDiv(band.High-band.Low, cached)
		for first := band.Low; first < band.Low+n; first++ {
			size := ceilDiv(band.High-first, n)
			piles, free = append(piles, pile{free[:size], first, n}), free[size:]
		}
	}
	seed := random(rng.next())
	parallel.Each(parallel.Split(len(piles), 4), func(_ int, span parallel.Span) {
		for _, pile := range piles[span.Low:span.High] {
			at, _ := slices.BinarySearch(starts[1:], int32(pile.first))
			for i := range pile.batches {
				for int(starts[at+1]) <= pile.first+i*pile.stride {
					at++
				}
				pile.batches[i] = int32(sorted[at].value)
			}
			own := seed.fork(uint64(pile.first))
			shuffle(&own, pile.batches)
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

func perMille(x, parts int64) int64 { return x/1000*parts + x%1000*parts/1000 }

// sum returns the load of some batches.
func (s *schedule) sum(batches []int32) (sum load) {
	for _, b := range batches {
		sum = sum.plus(s.patterns[b].load)
	}
	return sum
}

// roundsTime is the time that the schedule takes if ranks wait after every batch.
func (s *schedule) roundsTime() int64 { return s.time(1) }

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

// feedRunts lifts each step that has under half the mean tokens, by trading its lightest
// batches for the heaviest of other steps. That costs time, but an optimizer step on a few
// tokens is mostly noise.
func (s *schedule) feedRunts() {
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
	var donors heap // richest first
	for i := range sums {
		sums[i] = s.sum(step(i)).tokens
	}
	if slices.Min(sums) >= floor {
		return
	}
	for i, sum := range sums {
		if sum > floor {
			donors.push(-sum, i)
		}
	}
	for runt := range sums {
		for sums[runt] < floor && len(donors) > 0 {
			donor := donors[0].value
			light := extreme(step(runt), func(b int32) int64 { return -tokens(b) })
			heavy := extreme(step(donor), tokens)
			gain := tokens(*heavy) - tokens(*light)
			if gain <= 0 {
				break
			}
			if sums[donor]-gain < floor {
				donors.pop()
				continue
			}
			*light, *heavy = *heavy, *light
			sums[runt], sums[donor] = sums[runt]+gain, sums[donor]-gain
			donors.raise(-sums[donor])
		}
	}
}

// extreme points at the first element with the greatest key.
func extreme(s []int32, key func(int32) int64) *int32 {
	best := &s[0]
	for i := range s {
		if key(s[i]) > key(*best) {
			best = &s[i]
		}
	}
	return best
}
