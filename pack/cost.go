package pack

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/random"
)

// Limits that keep the cost of any one sample under maxEpochCost.
const (
	maxEpochCost  = 1 << 62
	maxSampleTerm = 1 << 40
	maxTokenTerm  = 1 << 32
	maxSquareTerm = 1 << 10
)

var errTooCostly = hint.With(errors.New("the cost of the epoch does not fit 62 bits"),
	"plan the dataset in parts, or give {Cost} in a larger unit")

// A Cost models the time that a sample takes, in any unit. For an aligned length l it is
//
//	Sample + Token·l + Square·l² + Windowed·w(l) + Image·i
//
// where w(l) is l² up to Window and 2·Window·l - Window² beyond it, and i of the sample's tokens
// belong to [Options.Images]. The tokens from a to b of a sample cost the difference between those
// lengths, and Sample is paid once.
type Cost struct {
	Sample   int64 // whatever its length
	Token    int64 // the linear layers
	Square   int64 // layers that attend to the whole sample
	Windowed int64 // layers that attend to a sliding window
	Window   int64 // the tokens in that window

	// Fetch is what a rank pays for each earlier token of its samples that another rank holds.
	// If all attention is windowed, only those within the window count. The default is Token/6.
	Fetch int64

	// Image is what each token of an image costs in the vision tower.
	Image int64 `json:",omitempty"`
}

// of returns the cost of a sample of aligned length l.
func (c *Cost) of(l int64) int64 {
	window := min(l, c.Window)
	return c.Sample + c.Token*l + c.Square*l*l + c.Windowed*window*(2*l-window)
}

// OfLengths returns the cost of a sample of each length.
func (c *Cost) OfLengths(lengths []int32) ([]int64, error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	costs := make([]int64, len(lengths))
	for i, length := range lengths {
		if err := within("a length", int(length), 0, maxItemTokens); err != nil {
			return nil, err
		}
		costs[i] = c.of(int64(length))
	}
	return costs, nil
}

// between returns the cost of the tokens from start to stop of a sample, without the Sample term.
func (c *Cost) between(start, stop int64) int64 { return c.of(stop) - c.of(start) }

func (c *Cost) onlyWindowed() bool { return c.Square == 0 && c.Windowed > 0 }

// visible returns how many of so many earlier tokens a token needs.
func (c *Cost) visible(earlier int64) int64 {
	if c.onlyWindowed() {
		return min(earlier, c.Window)
	}
	return earlier
}

// SampleCost validates the options, and returns the cost that they describe: Cost, or else the
// cost that Attention and HiddenSize stand for.
func (o Options) SampleCost() (Cost, error) {
	err := o.Validate()
	o.HiddenSize = cmp.Or(o.HiddenSize, defaultHiddenSize)
	return o.cost(), err
}

// cost returns the cost that the options describe, in whichever way they do.
func (o *Options) cost() Cost {
	switch {
	case o.Cost != Cost{}:
		return o.Cost
	case o.Attention == AttentionLinear:
		return Cost{Token: 1}
	}
	return Cost{Token: 6 * int64(o.HiddenSize), Square: 1}
}

func (c *Cost) validate() error {
	err := cmp.Or(
		within("sample", c.Sample, 0, maxSampleTerm),
		within("token", c.Token, 0, maxTokenTerm),
		within("square", c.Square, 0, maxSquareTerm),
		within("windowed", c.Windowed, 0, maxSquareTerm),
		within("window", c.Window, 0, math.MaxInt32),
		within("fetch", c.Fetch, 0, maxTokenTerm),
		within("image", c.Image, 0, maxTokenTerm),
	)
	switch {
	case c.Windowed > 0 && c.Window == 0:
		return hint.With(hint.Errorf("{Cost} has windowed without window"), "add the tokens in the sliding window, as in window=4096")
	case err != nil:
		return hint.With(hint.Errorf("in {Cost}, %w", err), "the unit is yours to choose, so sample, token, square, windowed and fetch may be scaled together")
	case c.of(1) == 0:
		return hint.With(hint.Errorf("under this {Cost} a sample costs nothing"), "set sample, token, square or windowed")
	}
	return nil
}

// Costs returns the modelled cost of each batch of a plan, and of each batch of the packing that
// [Summary.GainOverUnbalanced] compares it with, padding and fetching included. Both run by step, then micro-batch,
// then rank; the unbalanced packing's last step may be short. The plan must be that of these lengths and options.
func Costs(lengths []int32, opts Options, plan *Plan) (planned, unbalanced []int64, err error) {
	if err := opts.Validate(); err != nil {
		return nil, nil, err
	}
	opts = opts.withDefaults()
	items, err := newHistogram(lengths, &opts, 0)
	if err != nil {
		return nil, nil, err
	}

	_, planned = plan.Loads(opts)

	var rng random.Source
	for _, p := range items.uncut().unbalanced() {
		unbalanced = append(unbalanced, slices.Repeat([]int64{p.cost}, p.copies)...)
	}
	random.Shuffle(&rng, unbalanced)
	return planned, unbalanced, nil
}

// CutCosts returns two parts of each batch's cost in a context-parallel plan: that of its pieces of
// cut samples, and that of fetching. The plan must be that of these options.
func CutCosts(opts Options, plan *Plan) (pieces, fetching []int64) {
	opts = opts.withDefaults()
	sample := func(i int32) [2]int32 { return [2]int32{plan.Samples[i], opts.Origin(plan.Starts[i])} }
	cut := map[[2]int32]bool{}
	for i := range int32(len(plan.Samples)) {
		if !opts.begins(plan, i) {
			cut[sample(i)] = true
		}
	}
	pieces, fetching = make([]int64, len(plan.Fetched)), make([]int64, len(plan.Fetched))
	for b, tokens := range plan.Fetched {
		fetching[b] = opts.Cost.Fetch * tokens
		for i := plan.Offsets[b]; i < plan.Offsets[b+1]; i++ {
			if cut[sample(i)] && !plan.isFiller(b) {
				pieces[b] += opts.entryCost(plan, i)
			}
		}
	}
	return pieces, fetching
}

// Loads returns the tokens that each batch computes, and the batch's modelled cost. Both include
// padding, and the cost includes fetching. For a step with Prefixes or Sizes, the cost is the batch's
// time. The plan must be that of these options.
func (p *Plan) Loads(opts Options) (tokens, costs []int64) {
	opts = opts.withDefaults()
	tokens, costs = make([]int64, len(p.Offsets)-1), make([]int64, len(p.Offsets)-1)
	for b := range tokens {
		l := opts.plannedLoad(p, b)
		tokens[b], costs[b] = l.tokens, l.cost
	}
	return tokens, costs
}

func (o *Options) plannedLoad(p *Plan, b int) (sum load) {
	if o.timed() && !o.ContextParallel {
		return o.timedLoad(p, b)
	}
	sum = o.loadWithoutImages(p, b)
	sum.cost += o.plannedImageCost(p, b)
	return sum
}

func (o *Options) loadWithoutImages(p *Plan, b int) (sum load) {
	if o.Common != nil && p.Summary.SharedTokens > 0 {
		sum, _ = o.commonLoad(p, b)
		return sum
	}
	if o.Shared == nil && !o.ContextParallel {
		return o.batchLoad(p.Lengths[p.Offsets[b]:p.Offsets[b+1]])
	}
	for i := p.Offsets[b]; i < p.Offsets[b+1]; i++ {
		sum = sum.plus(load{int64(p.Lengths[i]), 1, o.entryCost(p, i)})
	}
	if o.ContextParallel {
		sum.cost += o.Cost.Fetch * p.Fetched[b]
	}
	return sum
}

// timedLoad returns the load of a batch of a step with Prefixes or Sizes, with its time as its cost.
func (o *Options) timedLoad(p *Plan, b int) (sum load) {
	low, high := p.Offsets[b], p.Offsets[b+1]
	if p.Starts == nil || slices.Max(p.Starts[low:high]) == 0 {
		sum = o.batchLoad(p.Lengths[low:high])
	} else {
		var before int32
		for i := low; i < high; i++ {
			length := p.Starts[i] + p.Lengths[i]
			cost := o.Cost.of(int64(length)) - o.Cost.gain(p.Starts[i], length, before)
			sum, before = sum.plus(load{int64(p.Lengths[i]), 1, cost}), length
		}
		sum.cost += o.Cost.segmented(sum.tokens)
	}
	clock := o.clock()
	sum.cost = clock.time(sum.tokens, sum.cost+o.plannedImageCost(p, b), 0)
	return sum
}

func (o *Options) entryCost(p *Plan, i int32) int64 {
	start := int64(p.Starts[i] - o.Origin(p.Starts[i]))
	cost := o.Cost.between(start, start+int64(p.Lengths[i]))
	if o.begins(p, i) {
		cost += o.Cost.Sample
	}
	return cost
}

// begins reports whether an entry starts where its sample does, or where its shared prefix ends.
func (o *Options) begins(p *Plan, i int32) bool {
	return p.Starts[i] == o.Origin(p.Starts[i]) || o.Shared != nil && p.Starts[i] == o.Shared[p.Samples[i]]
}
