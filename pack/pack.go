package pack

import (
	"errors"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/hint"
)

// Labels of the random streams that an epoch's stages draw from.
const (
	streamBatches = iota
	streamItems
)

// NewPlan plans one epoch over samples of the given lengths.
//
// Every sample with a token in it is planned exactly once, unless TooLong or DropLast
// leaves it out. No batch is empty or over budget, and every rank has as many batches.
func NewPlan(lengths []int32, opts Options) (*Plan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	items, err := takeCensus(lengths, &opts)
	if err != nil {
		return nil, err
	}

	var (
		wg    sync.WaitGroup
		peers baselines
	)
	wg.Go(func() { peers = modelBaselines(items) })
	plan := planShuffled
	if opts.Order == OrderGiven {
		plan = planGiven
	}
	e := plan(items)
	wg.Wait()
	if e == nil {
		return nil, hint.With(errors.New("the samples do not fill one step, so none would be left"),
			"leave out --drop-last, or lower --max-tokens")
	}

	p := &Plan{Ranks: opts.Ranks, Accum: opts.Accum, Filler: e.addFiller(items), Summary: summarize(items, e, peers)}
	p.Summary.FillerBatches = len(p.Filler)
	p.Samples, p.Starts, p.Offsets = items.unfold(e.items, e.offsets)
	return p, nil
}

// An epoch is a plan in terms of items. The planners return nil for one without steps.
type epoch struct {
	problem // the items that are planned
	items   []int32
	offsets []int32
	time    int64 // the sum over steps of the costliest rank's cost
}

// addFiller puts a shortest item into each empty batch, and returns which those were.
func (e *epoch) addFiller(c *census) (filler []int32) {
	batches := len(e.offsets) - 1
	if len(e.items) >= batches {
		return nil
	}
	shortest := int32(slices.IndexFunc(c.keys, func(key int32) bool { return c.kindOf(key) == 0 }))
	items, offsets := make([]int32, 0, batches), []int32{0}
	for b := range batches {
		if items = append(items, e.items[e.offsets[b]:e.offsets[b+1]]...); e.offsets[b] == e.offsets[b+1] {
			items, filler = append(items, shortest), append(filler, int32(b))
		}
		offsets = append(offsets, int32(len(items)))
	}
	e.items, e.offsets = items, offsets
	return filler
}

func planShuffled(items *census) *epoch {
	rng := random(items.Seed).fork(items.Epoch)

	var (
		wg      sync.WaitGroup
		shelved shelves
	)
	wg.Go(func() { shelved = shelve(items, rng.fork(streamItems)) })
	s := items.schedule(rng.fork(streamBatches))
	wg.Wait()
	if s == nil {
		return nil
	}
	return s.assign(shelved)
}
