// Package estimate counts the tokens that Lockstep's trainers save in one epoch of a recipe.
//
// A recipe shuffles its samples, puts a fixed number in each batch, and takes Ranks times Accum
// batches in a step. Its padded and real tokens follow from the samples' lengths. The computed
// tokens depend on the samples' contents, and are counted on a random sample of the rows.
package estimate

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
	"github.com/lockstep/lockstep/lengths"
	"github.com/lockstep/lockstep/pack"
)

// Bounds on the rows whose tokens are kept. They were tuned on agent conversations of 6,000 tokens,
// where they allow about 40 steps of 32 samples, and give the computed tokens to within a few percent.
const (
	maxSampledTokens = 1 << 23
	maxSampledRows   = 1 << 16
)

// maxStepSamples bounds the samples in a step, all of whose tokens must be in memory at once.
const maxStepSamples = 1 << 20

// A Recipe describes the steps of a trainer that pads its batches.
type Recipe struct {
	BatchSize int // samples in each batch

	// Options gives Ranks, Accum, Seed and Epoch, and how a step is planned. A MaxTokens of 0 is no
	// limit. TooLong applies only to MaxLength, and a sample over MaxTokens is always an error.
	pack.Options
}

// Tokens are the counts for one epoch.
type Tokens struct {
	Samples int   `json:"samples"`
	Steps   int   `json:"steps"`
	Padded  int64 `json:"padded_tokens"`
	Real    int64 `json:"real_tokens"`

	EmptySamples      int   `json:"empty_samples"`        // left out for having no tokens
	TooLongSamples    int   `json:"too_long_samples"`     // truncated or dropped
	TooLongTokensLost int64 `json:"too_long_tokens_lost"` // cut off or dropped with them

	*Savings // nil if the rows' tokens are unknown
}

// Savings divide the real tokens into three parts.
type Savings struct {
	Computed int64 `json:"computed_tokens"`
	Shared   int64 `json:"shared_tokens"`  // in a prefix that the batch computes for another sample
	Skipped  int64 `json:"skipped_tokens"` // after the last label of their sample

	// PlannedSteps is how many steps were planned to find the parts. If that is fewer than the
	// epoch has, the parts are scaled up to the epoch's real tokens.
	PlannedSteps int `json:"planned_steps"`
}

// Validate reports a recipe that no dataset could be counted with.
func (r Recipe) Validate() error {
	if err := r.limits().Validate(); err != nil {
		return err
	}
	if most := maxStepSamples / (r.Ranks * r.Accum); r.BatchSize < 1 || r.BatchSize > most {
		return hint.Errorf("{BatchSize} must be from 1 to %d, not %d", most, r.BatchSize)
	}
	if r.TooLong == pack.TooLongSplit {
		return hint.With(hint.Errorf("{TooLong=split} cannot go with {BatchSize}, because a trainer splits no sample"),
			"choose {TooLong=error|truncate|drop}")
	}
	return nil
}

// Sample says which rows' tokens [Recipe.Count] needs.
func (r Recipe) Sample() *lengths.SampleOptions {
	return &lengths.SampleOptions{Seed: r.Seed, MinRows: r.stepSamples(), MaxRows: maxSampledRows, MaxTokens: maxSampledTokens}
}

func (r Recipe) stepSamples() int { return r.BatchSize * r.Accum * r.Ranks }

// limits returns the options with a budget that the planner accepts.
func (r Recipe) limits() pack.Options {
	opts := r.Options
	opts.MaxTokens = cmp.Or(opts.MaxTokens, math.MaxInt32)
	return opts
}

// Count counts one epoch of a valid recipe over a table that was read with [Recipe.Sample].
func (r Recipe) Count(table *lengths.Table) (Tokens, error) {
	kept, err := r.keptLengths(table.Lengths)
	if err != nil {
		return Tokens{}, err
	}
	var t Tokens
	for row, length := range table.Lengths {
		if t.Real += int64(kept[row]); length == 0 {
			t.EmptySamples++
		} else if kept[row] < length {
			t.TooLongSamples, t.TooLongTokensLost = t.TooLongSamples+1, t.TooLongTokensLost+int64(length-kept[row])
		}
	}
	sample := slices.DeleteFunc(slices.Clone(table.Sample), func(row lengths.Row) bool { return kept[row.Number] == 0 })
	for i, row := range sample {
		sample[i].Tokens = row.Tokens[:kept[row.Number]]
	}

	epoch := slices.DeleteFunc(kept, func(length int32) bool { return length == 0 })
	switch {
	case len(epoch) == 0 && t.TooLongSamples > 0:
		return t, hint.With(errors.New("all samples are too long, so none would be left"), "raise {MaxLength}, or choose {TooLong=truncate}")
	case len(epoch) == 0:
		return t, hint.With(errors.New("no sample has any tokens"), "check that the data is tokenized and not empty")
	}
	// Both shuffles are the same permutation if the sample is the whole dataset.
	random.Shuffle(new(r.shuffle()), epoch)
	random.Shuffle(new(r.shuffle()), sample)
	t.Samples, t.Steps = len(epoch), ints.CeilDiv(len(epoch), r.stepSamples())
	for batch := range slices.Chunk(epoch, r.BatchSize) {
		t.Padded += int64(len(batch)) * int64(slices.Max(batch))
	}
	if len(sample) < len(epoch) && len(sample) > r.stepSamples() {
		sample = sample[:len(sample)-len(sample)%r.stepSamples()] // a part of a step would share too little
	}
	if len(sample) > 0 {
		t.Savings, err = r.savings(sample, t.Real)
	}
	return t, err
}

func (r Recipe) shuffle() random.Source { return random.Source(r.Seed).Fork(r.Epoch) }

// keptLengths applies MaxLength, and then checks that every sample fits a batch.
func (r Recipe) keptLengths(all []int32) ([]int32, error) {
	kept, err := pack.KeptLengths(all, pack.Options{Ranks: 1, MaxTokens: math.MaxInt32, MaxLength: r.MaxLength, TooLong: r.TooLong})
	if _, tooLong := errors.AsType[*pack.TooLongError](err); tooLong { // whose own hint offers to split
		return nil, withHint(err, "raise {MaxLength} to %d, or choose {TooLong=truncate|drop}", slices.Max(all))
	} else if err != nil || r.MaxTokens == 0 {
		return kept, err
	}
	if _, err = pack.KeptLengths(kept, pack.Options{Ranks: 1, MaxTokens: r.MaxTokens}); err != nil {
		return nil, withHint(err, "raise {MaxTokens} to %d, or give the recipe's {MaxLength}", slices.Max(kept))
	}
	return kept, nil
}

// withHint replaces the hint of an error.
func withHint(err error, format string, args ...any) error {
	return hint.With(hint.Errorf("%s", hint.Message(err)), format, args...)
}
