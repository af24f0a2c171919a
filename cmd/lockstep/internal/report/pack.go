package report

import (
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/pack"
)

// Pack summarizes a batch plan.
func Pack(plan *pack.Plan, opts pack.Options) Summary {
	var s Summary
	p := plan.Summary
	s.add("samples", "%s with %s", number(p.Samples), count(p.Tokens, "token"))
	if p.SharedTokens > 0 {
		s.add("shared", "%s more, which other rows compute", count(p.SharedTokens, "token"))
	}
	s.add("steps", "%s (lower bound %s), each %s on %s", number(p.Steps), number(p.MinSteps),
		count(plan.Accum, "batch"), count(plan.Ranks, "rank"))
	s.add("fill", "%.2f%% of %s a batch", 100*p.Fill, count(opts.MaxTokens, "token"))
	if opts.Layout == pack.LayoutPadded {
		s.add("padding", "%.2f%% of the tokens computed", 100*p.Padding)
		s.add("busy", "%.2f%% (modelled), with padding counted as idle", 100*p.Busy)
		s.add("gain", "%.2fx over fixed-size batches, %.2fx over length-sorted batches (modelled)", p.GainOverPadded, p.GainOverUnbalanced)
		return s
	}
	if opts.ContextParallel {
		s.add("spread", "%s, for which ranks fetch %s", count(p.CutSamples, "sample"), count(p.FetchedTokens, "token"))
		s.add("busy", "%.2f%% (modelled; at most %.2f%% for these steps), with fetching counted as idle", 100*p.Busy, 100*p.MaxBusy)
	} else {
		s.add("busy", "%.2f%% (modelled)", 100*p.Busy)
	}
	s.add("gain", "%.2fx over padded batches, %.2fx over unbalanced packing (modelled)", p.GainOverPadded, p.GainOverUnbalanced)
	return s
}

// A Warning says what a plan leaves out or makes up.
type Warning struct {
	About string // for programs, such as "filler"
	Text  hint.Text
}

// PackWarnings says what a batch plan leaves out, cuts or adds.
func PackWarnings(p pack.Summary, opts pack.Options) (warnings []Warning) {
	warn := func(about string, when bool, format string, args ...any) {
		if when {
			warnings = append(warnings, Warning{about, hint.Textf(format, args...)})
		}
	}
	long, lost := hint.Text{count(p.TooLongSamples, "sample")}, count(p.TooLongTokensLost, "token")
	if opts.MaxLength > 0 {
		long = hint.Textf("%s over %s", long, bindingLimit(opts))
	}
	share := 100 * float64(p.TooLongTokensLost) / float64(p.TooLongTokensLost+p.Tokens)
	if p.TooLongSamples > 0 {
		warn("too long", opts.TooLong == pack.TooLongTruncate, "truncated %s, losing %s (%.2f%%)", long, lost, share)
		warn("too long", opts.TooLong == pack.TooLongDrop, "dropped %s as too long, losing %s (%.2f%%)", long, lost, share)
		warn("too long", opts.TooLong == pack.TooLongSplit, "split %s into pieces, which do not attend to each other", long)
	}
	warn("empty", p.EmptySamples > 0, "left out %s with no tokens", count(p.EmptySamples, "sample"))
	warn("drop last", p.DropLastSamples > 0, "left out %s beyond the last whole step", count(p.DropLastSamples, "sample"))
	warn("filler", p.FillerBatches > 0, "too few samples to go round: added %s of filler, which must not count in the loss", count(p.FillerBatches, "batch"))
	return warnings
}

// bindingLimit names the limit that makes samples too long, where there are two.
func bindingLimit(opts pack.Options) hint.Text {
	length, budget := hint.Textf("{MaxLength} %d", opts.MaxLength), hint.Textf("{MaxTokens} %d", opts.MaxTokens)
	if opts.ContextParallel {
		budget = hint.Textf("%s on each of %s", budget, count(opts.Ranks, "rank"))
	}
	switch {
	case opts.Limit() < opts.MaxLength:
		return budget
	case opts.Groups != nil || opts.GroupSize > 1:
		return hint.Textf("%s or %s by group", length, budget)
	}
	return length
}
