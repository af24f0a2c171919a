package report

import (
	"github.com/lockstep/lockstep/cmd/lockstep/internal/estimate"
	"github.com/lockstep/lockstep/pack"
)

// Estimate summarizes what the trainers would save in one epoch of a recipe.
func Estimate(t estimate.Tokens, r estimate.Recipe) Summary {
	var s Summary
	s.add("samples", "%s in %s, each %s of %s on %s", number(t.Samples), count(t.Steps, "step"),
		count(r.Accum, "batch"), number(r.BatchSize), count(r.Ranks, "rank"))
	s.add("padded", "%s, %.2fx the real tokens", count(t.Padded, "token"), ratio(t.Padded, t.Real))
	s.add("real", "%s", count(t.Real, "token"))
	switch {
	case t.Savings == nil:
		s.add("computed", "at most the real tokens; sharing is unknown, because only the rows' lengths are known")
		s.add("gain", "at least %.2fx over padded (in counts of tokens, not in time)", ratio(t.Padded, t.Real))
	case t.Computed == 0:
		s.add("computed", "0 tokens, because no sample has a label")
	default:
		s.add("computed", "%s, without %s in shared prefixes and %s that no label depends on",
			count(t.Computed, "token"), number(t.Shared), number(t.Skipped))
		s.add("gain", "%.2fx over padded, %.2fx over real (in counts of tokens, not in time)",
			ratio(t.Padded, t.Computed), ratio(t.Real, t.Computed))
	}
	if t.Savings != nil && t.PlannedSteps < t.Steps {
		s.add("sampled", "the computed tokens are estimated from %s", count(t.PlannedSteps, "random step"))
	}
	s.add("python", "trainer = lockstep.PackedSFTTrainer(...)  # in place of SFTTrainer, with the same arguments")
	return s
}

func ratio(a, b int64) float64 { return float64(a) / float64(b) }

// EstimateWarnings says what an estimate leaves out.
func EstimateWarnings(t estimate.Tokens, r estimate.Recipe) []Warning {
	left := pack.Summary{
		Tokens: t.Real, EmptySamples: t.EmptySamples, TooLongSamples: t.TooLongSamples, TooLongTokensLost: t.TooLongTokensLost,
	}
	return PackWarnings(left, pack.Options{MaxTokens: r.MaxLength, MaxLength: r.MaxLength, TooLong: r.TooLong})
}
