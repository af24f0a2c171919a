package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// modelledDraws bounds how many samples or batches a baseline's model runs through.
const modelledDraws = 1 << 16

// baselines holds the modelled time for each unit of useful cost under other ways to batch.
type baselines struct{ padded, unbalanced float64 }

func summarize(all *histogram, e *epoch, peers baselines) Summary {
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

// countPadding completes the summary of a padded plan. So far it has been told only of items,
// and a group is an item with its own padding.
func (p *Plan) countPadding(o *Options, time int64) {
	var tokens, area, useful int64
	for b := range len(p.Offsets) - 1 {
		if p.isFiller(b) {
			continue
		}
		lengths := p.Lengths[p.Offsets[b]:p.Offsets[b+1]]
		area += o.batchLoad(lengths).tokens
		for _, length := range lengths {
			tokens, useful = tokens+int64(length), useful+o.loadOf(int(length)).cost
		}
	}
	s := &p.Summary
	s.Tokens, s.Fill = tokens, float64(tokens)/float64((len(p.Offsets)-1)*o.MaxTokens)
	s.Padding = float64(area-tokens) / float64(area)
	s.Busy = float64(useful) / float64(time) / float64(o.Ranks)
}

// countShared completes the summary of a plan with shared prefixes: what its rows have beyond
// the tokens that it computes.
func (p *Plan) countShared(lengths []int32) {
	counted := make([]bool, len(lengths))
	p.Summary.SharedTokens = -p.Summary.Tokens
	for b := range len(p.Offsets) - 1 {
		if p.isFiller(b) {
			continue
		}
		for _, row := range p.Samples[p.Offsets[b]:p.Offsets[b+1]] {
			if !counted[row] {
				counted[row] = true
				p.Summary.SharedTokens += int64(lengths[row])
			}
		}
	}
}

// countCuts completes the summary of a context-parallel plan.
func (p *Plan) countCuts(e *epoch, cuts cutTotals) {
	s := &p.Summary
	s.MinSteps, s.FillerBatches, s.CutSamples = e.steps(e.minCutBatches()), len(p.Filler), cuts.cutSamples
	s.MaxBusy = float64(e.total().cost) / float64(cuts.minTime) / float64(e.Ranks)
	for _, tokens := range p.Fetched {
		s.FetchedTokens += tokens
	}
}

// uncut returns the problem that the baselines solve. They cut nothing, so their budget is raised
// to the longest item.
func (p problem) uncut() problem {
	if !p.hasOversize() {
		return p
	}
	o := *p.Options
	o.MaxTokens = int(p.kinds[len(p.kinds)-1].tokens)
	return problem{&o, p.kinds}
}

func modelBaselines(c problem) baselines {
	var rng random.Source

	// Padded batches hold as many items as would fit if all were the longest.
	longest := c.kinds[len(c.kinds)-1]
	size := int(min(int64(c.MaxTokens)/longest.tokens, int64(c.MaxSamples)/longest.samples))
	if c.Layout == LayoutPadded {
		largest := slices.MaxFunc(c.kinds, func(a, b kind) int { return cmp.Compare(a.samples, b.samples) })
		size = int(max(1, c.maxRows(longest.row().tokens)/largest.samples))
	}
	size = min(size, ints.CeilDiv(c.items(), c.batchesPerStep()))
	items := drawLoads(c.kinds, size*c.batchesPerStep(), &rng)
	var padded []load
	for batch := range slices.Chunk(items, size) {
		padded = append(padded, c.padAll(batch))
	}

	var (
		full  []kind
		spent int64
	)
	for _, b := range c.unbalanced() {
		full, spent = append(full, kind{load: b.load, count: b.copies}), spent+b.cost*int64(b.copies)
	}
	batches := drawLoads(full, c.batchesPerStep(), &rng)
	overhead := float64(spent) / float64(c.total().cost) // of padding; 1 if packed

	return baselines{c.timeOf(padded) / sumOf(items), c.timeOf(batches) / sumOf(batches) * overhead}
}

// unbalanced returns the batches of a planner that only fills the budget.
func (p problem) unbalanced() []pattern {
	if p.Layout == LayoutPadded {
		return p.fullRectangles()
	}
	return p.fill(firstFitDecreasing)
}

// padAll returns the cost of some items padded to the costliest, as a load. In the packed
// layout a group shares one row.
func (o *Options) padAll(items []load) (sum load) {
	var widest int64
	for _, item := range items {
		rows := int64(1)
		if o.Layout == LayoutPadded {
			rows = item.samples
		}
		sum.samples, widest = sum.samples+rows, max(widest, item.cost/rows)
	}
	sum.cost = sum.samples * widest
	return sum
}

// drawLoads returns the loads of all members of the kinds, in random order. If there are
// many, it returns those of an evenly spaced selection that is a whole number of steps.
func drawLoads(kinds []kind, perStep int, rng *random.Source) []load {
	all := problem{kinds: kinds}.items()
	n := min(all, ints.CeilDiv(modelledDraws, perStep)*perStep)
	loads, passed := make([]load, 0, n), 0
	for _, k := range kinds {
		for passed += k.count; len(loads) < n && (2*len(loads)+1)*all/(2*n) < passed; {
			loads = append(loads, k.load)
		}
	}
	random.Shuffle(rng, loads)
	return loads
}

// timeOf returns how long these batches take when they go to ranks in turn.
func (o *Options) timeOf(batches []load) (time float64) {
	ranks := make([]float64, o.Ranks)
	for step := range slices.Chunk(batches, o.batchesPerStep()) {
		clear(ranks)
		for b, batch := range step {
			ranks[b%o.Ranks] += float64(batch.cost)
		}
		time += slices.Max(ranks)
	}
	return time
}

func sumOf(loads []load) (sum float64) {
	for _, l := range loads {
		sum += float64(l.cost)
	}
	return sum
}
