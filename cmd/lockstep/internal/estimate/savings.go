package estimate

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/parallel"
	"github.com/lockstep/lockstep/lengths"
	"github.com/lockstep/lockstep/pack"
)

// savings plans the steps that shuffled rows form, and scales their counts to an epoch's tokens.
func (r Recipe) savings(rows []lengths.Row, epochTokens int64) (*Savings, error) {
	steps := slices.Collect(slices.Chunk(rows, r.stepSamples()))
	each, errs := make([]Savings, len(steps)), make([]error, len(steps))
	parallel.Each(parallel.Split(len(steps), 1), func(_ int, span parallel.Span) {
		for i := span.Low; i < span.High; i++ {
			each[i], errs[i] = r.planStep(steps[i])
		}
	})
	if err := cmp.Or(errs...); err != nil {
		return nil, err
	}
	var shared, skipped, all int64
	for _, s := range each {
		shared, skipped, all = shared+s.Shared, skipped+s.Skipped, all+s.Computed+s.Shared+s.Skipped
	}
	scale := func(part int64) int64 {
		high, low := bits.Mul64(uint64(part), uint64(epochTokens))
		scaled, _ := bits.Div64(high, low, uint64(all))
		return int64(scaled)
	}
	shared, skipped = scale(shared), scale(skipped)
	return &Savings{Computed: epochTokens - shared - skipped, Shared: shared, Skipped: skipped, PlannedSteps: len(steps)}, nil
}

// planStep divides the tokens of one step as the trainer's planner does.
func (r Recipe) planStep(rows []lengths.Row) (Savings, error) {
	var s Savings
	var samples [][]int32
	for _, row := range rows {
		needed := throughLastLabel(row)
		if s.Skipped += int64(len(row.Tokens) - len(needed)); len(needed) > 0 {
			samples = append(samples, needed)
		}
	}
	if len(samples) == 0 {
		return s, nil
	}

	slices.SortFunc(samples, slices.Compare)
	opts := r.limits()
	opts.Accum, opts.MaxLength, opts.TooLong = 0, 0, pack.TooLongRefuse
	sizes := make([]int32, len(samples))
	opts.Prefixes = make([]int32, len(samples))
	for i, tokens := range samples {
		if sizes[i] = int32(len(tokens)); i > 0 {
			opts.Prefixes[i] = commonPrefix(samples[i-1], tokens)
		}
	}
	plan, err := pack.NewStep(sizes, opts)
	if err != nil {
		return s, err
	}
	opts.Accum = plan.Accum
	if err := pack.Check(sizes, opts, plan); err != nil {
		return s, hint.With(err, "this is a bug in Lockstep; please report it with the input and the flags")
	}
	s.Computed, s.Shared = plan.Summary.Tokens, plan.Summary.SharedTokens
	return s, nil
}

// throughLastLabel returns the tokens that the loss depends on. No token predicts a sample's first
// token, so a label there does not count.
func throughLastLabel(row lengths.Row) []int32 {
	for end := len(row.Tokens); end > 1; end-- {
		if row.Labelled == nil || row.Labelled[end-1] {
			return row.Tokens[:end]
		}
	}
	return nil
}

func commonPrefix(a, b []int32) (n int32) {
	for int(n) < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}
