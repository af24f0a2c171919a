package pack

import "slices"

// A Plan is one epoch for all ranks. Its batches run by step, then micro-batch, then rank.
type Plan struct {
	Ranks, Accum int

	// Batch b holds the rows Samples[Offsets[b]:Offsets[b+1]]. The rows of a group are
	// adjacent and ascending.
	Samples []int32
	Offsets []int32

	// Entry i of Samples stands for Lengths[i] tokens of its row, from Starts[i] on.
	// Starts is nil, for all zeros, unless a sample was split or the options have Shared or
	// ContextParallel. A row that shares a prefix starts after it, and has a length of 0 if that
	// is all of it. The previous row of its group is then in the same batch, or with
	// ContextParallel in the same round, as are all pieces of a sample that is cut.
	//
	// With Prefixes and without ContextParallel, the rows of a batch ascend whatever their groups,
	// and a row that starts after 0 takes its earlier tokens from the entry before it.
	Lengths []int32
	Starts  []int32

	// With ContextParallel, Fetched counts for each batch the earlier tokens of its samples that it
	// needs from other ranks. Ranks need not communicate in a round where all are 0.
	Fetched []int64

	// Filler lists, ascending, the batches that exist only because there were too few
	// samples to go round. Each repeats a short sample and must add nothing to the loss.
	Filler []int32

	Summary Summary
}

// Batch returns the rows that rank runs as the given micro-batch of the given step.
func (p *Plan) Batch(step, micro, rank int) []int32 {
	b := (step*p.Accum+micro)*p.Ranks + rank
	return p.Samples[p.Offsets[b]:p.Offsets[b+1]:p.Offsets[b+1]]
}

func (p *Plan) isFiller(batch int) bool {
	_, found := slices.BinarySearch(p.Filler, int32(batch))
	return found
}

// A Summary says how good a plan is and what it leaves out.
// Busy and the gains are modelled from costs, not measured.
type Summary struct {
	Samples  int     `json:"samples"`   // planned; a sample that is split counts as several, one that is cut as one
	Tokens   int64   `json:"tokens"`    // computed, without alignment or filler
	Steps    int     `json:"steps"`     // the same for every seed and epoch
	MinSteps int     `json:"min_steps"` // no plan holds these samples in fewer
	Fill     float64 `json:"fill"`      // Tokens over the budget of all batches
	Busy     float64 `json:"busy"`      // the share of time that ranks work and do not wait

	// In the padded layout, Padding is the share of the rectangles' tokens that are padding,
	// and Busy does not count the time spent on it as work.
	Padding float64 `json:"padding,omitempty"`

	// GainOverPadded compares with shuffled batches of as many samples as always fit the
	// budget, padded to their longest. GainOverUnbalanced compares with first-fit-decreasing
	// packing, or in the padded layout with length-sorted batches that fill the budget, assigned to
	// ranks at random. Both are that epoch's time over this one's.
	GainOverPadded     float64 `json:"gain_over_padded"`
	GainOverUnbalanced float64 `json:"gain_over_unbalanced"`

	SharedTokens  int64 `json:"shared_tokens,omitempty"`  // not computed, since another row has them
	CutSamples    int   `json:"cut_samples,omitempty"`    // lying on more than one rank
	FetchedTokens int64 `json:"fetched_tokens,omitempty"` // whose keys a rank needs from another, summed over batches

	// With ContextParallel, no plan that has the same samples in each step is busier than MaxBusy.
	MaxBusy float64 `json:"max_busy,omitempty"`

	// For a step with Prefixes or Sizes, Time is the modelled time of the slowest rank, in the unit
	// of the cost, and no plan takes less than MinTime. Such a step has no gains.
	Time    int64 `json:"time,omitempty"`
	MinTime int64 `json:"min_time,omitempty"`

	FillerBatches     int   `json:"filler_batches"`
	EmptySamples      int   `json:"empty_samples"`        // left out for having no tokens
	TooLongSamples    int   `json:"too_long_samples"`     // truncated, dropped or split
	TooLongTokensLost int64 `json:"too_long_tokens_lost"` // cut off or dropped with them
	DropLastSamples   int   `json:"drop_last_samples"`    // left out by DropLast
}
