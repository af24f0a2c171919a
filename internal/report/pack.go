package report

import (
	"fmt"

	"github.com/lockstep/lockstep/pack"
)

// Pack summarizes a batch plan.
func Pack(plan *pack.Plan, opts pack.Options) Summary {
	var s Summary
	p := plan.Summary
	s.add("samples", "%s with %s", number(p.Samples), count(p.Tokens, "token"))
	s.add("steps", "%s (lower bound %s), each %s on %s", number(p.Steps), number(p.MinSteps),
		count(plan.Accum, "batch"), count(plan.Ranks, "rank"))
	s.add("fill", "%.2f%% of %s a batch", 100*p.Fill, count(opts.MaxTokens, "token"))
	if opts.Layout == pack.LayoutPadded {
		s.add("padding", "%.2f%% of the tokens computed", 100*p.Padding)
		s.add("busy", "%.2f%% (modelled), with padding counted as idle", 100*p.Busy)
		s.add("gain", "%.2fx over fixed-size batches, %.2fx over length-sorted batches (modelled)", p.GainOverPadded, p.GainOverUnbalanced)
		return s
	}
	s.add("busy", "%.2f%% (modelled)", 100*p.Busy)
	s.add("gain", "%.2fx over padded batches, %.2fx over unbalanced packing (modelled)", p.GainOverPadded, p.GainOverUnbalanced)
	return s
}

// PackWarnings says what a batch plan leaves out, cuts or adds.
func PackWarnings(p pack.Summary, opts pack.Options) (warnings []string) {
	warn := func(when bool, format string, args ...any) {
		if when {
			warnings = append(warnings, fmt.Sprintf(format, args...))
		}
	}
	long, lost := count(p.TooLongSamples, "sample"), count(p.TooLongTokensLost, "token")
	if opts.MaxLength > 0 {
		long += " over " + bindingLimit(opts)
	}
	share := 100 * float64(p.TooLongTokensLost) / float64(p.TooLongTokensLost+p.Tokens)
	if p.TooLongSamples > 0 {
		warn(opts.TooLong == pack.TooLongTruncate, "truncated %s, losing %s (%.2f%%)", long, lost, share)
		warn(opts.TooLong == pack.TooLongDrop, "dropped %s as too long, losing %s (%.2f%%)", long, lost, share)
		warn(opts.TooLong == pack.TooLongSplit, "split %s into pieces, which do not attend to each other", long)
	}
	warn(p.EmptySamples > 0, "left out %s with no tokens", count(p.EmptySamples, "sample"))
	warn(p.DropLastSamples > 0, "left out %s beyond the last whole step", count(p.DropLastSamples, "sample"))
	warn(p.FillerBatches > 0, "too few samples to go round: added %s of filler, which must not count in the loss", count(p.FillerBatches, "batch"))
	return warnings
}

// bindingLimit names the limit that makes samples too long, where there are two.
func bindingLimit(opts pack.Options) string {
	length, budget := fmt.Sprint("--max-length ", opts.MaxLength), fmt.Sprint("--max-tokens ", opts.MaxTokens)
	switch {
	case opts.Limit() < opts.MaxLength:
		return budget
	case opts.Groups != nil || opts.GroupSize > 1:
		return length + " or " + budget + " by group"
	}
	return length
}
