package pack

import (
	"errors"
	"sync"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// Labels of the random streams that an epoch's stages draw from.
const (
	streamBatches = iota
	streamItems
	streamRounds
	streamSteps
)

var errNoStep = hint.With(errors.New("the samples do not fill one step, so none would be left"),
	"leave out {DropLast}, or lower {MaxTokens}")

// NewPlan plans one epoch over samples of the given lengths.
//
// Every sample with a token in it is planned exactly once, unless TooLong or DropLast
// leaves it out. No batch is empty or over budget, and every rank has as many batches.
func NewPlan(lengths []int32, opts Options) (*Plan, error) {
	if opts.Common != nil {
		return planAroundCommon(lengths, opts)
	}
	p, err := newPlan(lengths, opts, 0)
	return p.Plan, err
}

// A rankedPlan is a plan with the figures by which [NewStep] chooses one.
type rankedPlan struct {
	*Plan
	time  int64 // modelled
	cost  int64 // of all its items
	items int
}

func newPlan(lengths []int32, opts Options, extraRuns int) (rankedPlan, error) {
	if err := opts.Validate(); err != nil {
		return rankedPlan{}, err
	}
	if opts.timed() {
		return rankedPlan{}, errOnlyForSteps
	}
	opts = opts.withDefaults()
	items, err := newHistogram(lengths, &opts, extraRuns)
	if err != nil {
		return rankedPlan{}, err
	}

	var (
		wg    sync.WaitGroup
		peers baselines
	)
	wg.Go(func() { peers = modelBaselines(items.uncut()) })
	plan := planShuffled
	if opts.Order == OrderGiven {
		plan = planGiven
	} else if items.hasOversize() {
		plan = planOversize
	}
	e, err := plan(items)
	wg.Wait()
	if err != nil {
		return rankedPlan{}, err
	}

	var p *Plan
	if opts.ContextParallel {
		var cuts cutTotals
		p, cuts = cutRounds(items, e)
		e.time = cuts.time
		p.Summary = summarize(items, e, peers)
		p.countCuts(e, cuts)
	} else {
		p = &Plan{
			Ranks: opts.Ranks, Accum: opts.Accum,
			Samples: e.items, Lengths: e.lengths, Offsets: e.offsets,
			Summary: summarize(items, e, peers),
		}
		p.addFiller(items)
		items.unfold(p)
	}
	if opts.Layout == LayoutPadded {
		p.countPadding(&opts, e.time)
	}
	if opts.Shared != nil {
		p.countShared(lengths)
	}
	return rankedPlan{p, e.time, e.total().cost, len(e.items)}, nil
}

// An epoch is a plan in terms of items.
type epoch struct {
	problem // the items that are planned
	items   []int32
	lengths []int32 // parallel to items
	offsets []int32
	time    int64 // the sum over steps of the costliest rank's cost
}

func planShuffled(items *histogram) (*epoch, error) {
	rng := random.Source(items.Seed).Fork(items.Epoch)

	var (
		wg     sync.WaitGroup
		byKind buckets
	)
	wg.Go(func() { byKind = fillBuckets(items, rng.Fork(streamItems)) })
	s, err := items.schedule(items.fewestBatches(), rng.Fork(streamBatches))
	wg.Wait()
	if err != nil {
		return nil, err
	}
	return s.assign(byKind), nil
}

// addFiller puts a shortest item into each empty batch. If one is empty, none has two items.
func (p *Plan) addFiller(c *histogram) {
	batches := len(p.Offsets) - 1
	if len(p.Samples) >= batches {
		return
	}
	shortest := c.shortest()
	items, lengths := make([]int32, batches), make([]int32, batches)
	for b := range batches {
		if i := p.Offsets[b]; i < p.Offsets[b+1] {
			items[b], lengths[b] = p.Samples[i], p.Lengths[i]
		} else {
			items[b], lengths[b] = shortest, int32(c.kinds[0].length)
			p.Filler = append(p.Filler, int32(b))
		}
	}
	p.Samples, p.Lengths, p.Offsets = items, lengths, ints.Indices(batches+1)
	p.Summary.FillerBatches = len(p.Filler)
}
