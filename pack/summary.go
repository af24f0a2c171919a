package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// modelledDraws bounds how many samples or batches a baseline's model runs through.
const modelledDraws = 1 << 16

// baselines holds the modelled time for each unit of useful cost under other ways to batch.
type baselines struct{ padded, unbalanced float64 }

func summarize(all *census, e *epoch, peers baselines) Summary {
	s, total, batches := all.lost, e.total(), len(e.offsets)-1
	s.Samples = int(total.samples)
	for _, k := range e.kinds {
		s.Tokens += k.length * int64(k.count)
	}
	s.Steps, s.MinSteps = e.steps(batches), e.steps(e.minBatches())
	s.Fill = float64(s.Tokens) / float64(batches*e.MaxTokens)
	s.Busy = float64(total.cost) / float64(e.time) / float64(e.Ranks)
	s.GainOverPadded = peers.padded * float64(total.cost) / float64(e.time)
	s.GainOverUnbalanced = peers.unbalanced * float64(total.cost) / float64(e.time)
	s.DropLastSamples = int(all.total().samples - total.samples)
	return s
}

func modelBaselines(c *census) baselines {
	var rng random

	// Padded batches hold as many items as would fit if all were the longest.
	longest := c.kinds[len(c.kinds)-1]
	size := int(min(int64(c.MaxTokens)/longest.tokens, int64(c.MaxSamples)/longest.samples))
	size = min(size, ints.CeilDiv(c.items(), c.batchesPerStep()))
	items := drawCosts(c.kinds, size*c.batchesPerStep(), &rng)
	var padded []int64
	for batch := range slices.Chunk(items, size) {
		padded = append(padded, slices.Max(batch)*int64(len(batch)))
	}

	var packed []kind
	for _, b := range c.fill(firstFitDecreasing, rng) {
		packed = append(packed, kind{load: b.load, count: b.copies})
	}
	batches := drawCosts(packed, c.batchesPerStep(), &rng)

	return baselines{c.timeOf(padded) / sumOf(items), c.timeOf(batches) / sumOf(batches)}
}

// drawCosts returns the costs of all members of the kinds, in random order. If there are
// many, it returns those of an evenly spaced selection that is a whole number of steps.
func drawCosts(kinds []kind, perStep int, rng *random) []int64 {
	all := problem{kinds: kinds}.items()
	n := min(all, ints.CeilDiv(modelledDraws, perStep)*perStep)
	costs, passed := make([]int64, 0, n), 0
	for _, k := range kinds {
		for passed += k.count; len(costs) < n && (2*len(costs)+1)*all/(2*n) < passed; {
			costs = append(costs, k.cost)
		}
	}
	shuffle(rng, costs)
	return costs
}

// timeOf returns how long batches of these costs take when they go to ranks in turn.
func (o *Options) timeOf(batches []int64) (time float64) {
	ranks := make([]float64, o.Ranks)
	for step := range slices.Chunk(batches, o.batchesPerStep()) {
		clear(ranks)
		for b, cost := range step {
			ranks[b%o.Ranks] += float64(cost)
		}
		time += slices.Max(ranks)
	}
	return time
}

func sumOf(costs []int64) (sum float64) {
	for _, cost := range costs {
		sum += float64(cost)
	}
	return sum
}
