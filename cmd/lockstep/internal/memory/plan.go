package memory

import (
	"errors"
	"slices"
	"sort"
)

const (
	// mostTokens is the largest batch of any plan.
	mostTokens = 1 << 24
	// recomputeRanges is the number of ranges among which the recomputed layers are divided.
	recomputeRanges = 4
)

// Options describe the run.
type Options struct {
	Budget     int64 // the bytes that one batch may use
	Longest    int64 // the tokens of the longest sample
	StepTokens int64 // about the most tokens that one rank has in a step
	OnCPU      bool
	IdleNanos  int64 // the time of a batch of very few tokens, or 0 if it is not known
}

// A Range holds the batches that have at most Tokens, and more than those of the range before.
type Range struct {
	Tokens     int64 `json:"tokens"`
	Recomputed int   `json:"recomputed"` // the layers that the range's largest batch recomputes
	Slowdown   int64 `json:"slowdown"`   // the time of a token, in thousandths of the fastest range's
}

// A Plan gives the sizes of the batches that fit.
type Plan struct {
	Ranges   []Range `json:"ranges"`   // ascending, and empty if no batch is known to fit
	Overhead int64   `json:"overhead"` // the time that any batch takes, as a number of tokens
}

// A Choice says how to run one batch.
type Choice struct {
	Recomputed int   `json:"recomputed"` // the fewest layers that fit, or all if nothing fits
	Peak       int64 `json:"peak"`       // the most bytes that the batch then needs
}

// Choose returns the fewest layers that a batch must recompute to stay within a budget.
func Choose(profile Profile, batch Batch, budget int64) (Choice, error) {
	if err := profile.validate(); err != nil {
		return Choice{}, err
	}
	if !batch.isValid() {
		return Choice{}, errors.New("the batch is out of range")
	}
	return newBound(profile).choose(batch, budget), nil
}

func (b bound) choose(batch Batch, budget int64) Choice {
	recomputed := sort.Search(b.Recomputable, func(n int) bool { return b.peak(batch, n) <= budget })
	return Choice{recomputed, b.peak(batch, recomputed)}
}

// NewPlan returns the ranges of batch sizes that fit in the budget, with the time of each.
func NewPlan(profile Profile, opts Options) (Plan, error) {
	if err := errors.Join(profile.validate(), opts.validate()); err != nil {
		return Plan{}, err
	}
	b, clock := newBound(profile), newTiming(profile, opts)
	most := b.capacity(b.Recomputable, opts)
	ends := clock.breaks(max(opts.StepTokens, opts.Longest))
	for part := range recomputeRanges + 1 {
		ends = append(ends, b.capacity(b.Recomputable*part/recomputeRanges, opts))
	}
	slices.Sort(ends)

	plan := Plan{Ranges: []Range{}, Overhead: clock.overhead}
	for _, tokens := range ends {
		if tokens == 0 || tokens > most {
			continue
		}
		recomputed := b.choose(opts.worstBatch(tokens), opts.Budget).Recomputed
		next := Range{tokens, recomputed, clock.slowdown(tokens, recomputed, b.Recomputable)}
		if n := len(plan.Ranges); n > 0 && plan.Ranges[n-1].Slowdown == next.Slowdown && plan.Ranges[n-1].Recomputed == recomputed {
			plan.Ranges = plan.Ranges[:n-1]
		}
		plan.Ranges = append(plan.Ranges, next)
	}
	for i, r := range slices.Backward(plan.Ranges) {
		plan.Ranges[i].Slowdown = r.Slowdown * thousand / plan.Ranges[0].Slowdown
	}
	return plan, nil
}

// capacity returns the most tokens that fit in a batch that recomputes so many layers.
func (b bound) capacity(recomputed int, opts Options) int64 {
	return int64(sort.Search(mostTokens, func(n int) bool {
		return b.peak(opts.worstBatch(int64(n)+1), recomputed) > opts.Budget
	}))
}

// worstBatch returns the batch of so many tokens that has the most pairs.
func (o Options) worstBatch(tokens int64) Batch {
	return Batch{Tokens: tokens, Samples: 1, Pairs: tokens * min(tokens, o.Longest)}
}

func (o Options) validate() error {
	if o.Longest < 1 || o.Longest > 1<<31 || o.StepTokens < 1 || o.Budget >= huge || o.IdleNanos < 0 || o.IdleNanos > huge {
		return errors.New("the options are out of range")
	}
	return nil
}
