package pack_test

import (
	"math/rand/v2"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

// drawTrees draws scattered groups whose rows share random prefixes, with duplicates and empty
// rows among them. No row is longer than longest.
func drawTrees(t *rapid.T, longest int) (lengths, groups, shared []int32) {
	rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "trees"), 0))
	previous := make([]int32, rapid.IntRange(1, 12).Draw(t, "groups"))
	for range rapid.IntRange(1, 60).Draw(t, "rows") {
		group, length := rng.IntN(len(previous)), 1+rng.Int32N(1+rng.Int32N(int32(longest)))
		common := rng.Int32N(1 + min(length, previous[group]))
		if len(lengths) > 0 && rng.IntN(6) == 0 {
			length, common = previous[group], previous[group]
		}
		lengths, groups, shared = append(lengths, length), append(groups, int32(group)), append(shared, common)
		previous[group] = length
	}
	return lengths, groups, shared
}

// drawOptions draws the options that every plan may have.
func drawOptions(t *rapid.T) pack.Options {
	return pack.Options{
		MaxTokens:  rapid.SampledFrom([]int{1, 7, 100, 4096, 131072}).Draw(t, "max tokens"),
		Ranks:      rapid.IntRange(1, 6).Draw(t, "ranks"),
		Accum:      rapid.IntRange(1, 3).Draw(t, "accum"),
		Seed:       rapid.Uint64().Draw(t, "seed"),
		Order:      rapid.SampledFrom([]pack.Order{pack.OrderShuffled, pack.OrderGiven}).Draw(t, "order"),
		MaxSamples: rapid.SampledFrom([]int{0, 0, 0, 1, 2, 5, 17}).Draw(t, "max samples"),
		Cost:       drawCost(t),
	}
}

func mustStep(t fataler, lengths []int32, opts pack.Options) *pack.Plan {
	t.Helper()
	opts.Accum = 0
	plan, err := pack.NewStep(lengths, opts)
	if err == nil {
		opts.Accum = plan.Accum
		err = pack.Check(lengths, opts, plan)
	}
	if err != nil {
		t.Fatalf("%v", err)
	}
	return plan
}

// keepsPromises plans a job as an epoch, as another epoch under another cost, without its last
// step, and as a single step.
func keepsPromises(t *rapid.T, lengths []int32, opts pack.Options) {
	first := mustPlan(t, lengths, opts).Summary
	opts.Epoch, opts.Cost = 3, drawCost(t)
	if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Steps || first.Steps < first.MinSteps {
		t.Fatalf("%d steps, then %d, with a lower bound of %d", first.Steps, later.Steps, first.MinSteps)
	}
	if step := mustStep(t, lengths, opts).Summary; step.Steps != 1 || step.Samples != first.Samples {
		t.Fatalf("the step is %+v, and the epoch %+v", step, first)
	}
	if opts.DropLast = true; first.Steps > 1 {
		if steps := mustPlan(t, lengths, opts).Summary.Steps; steps < first.Steps-1 || steps > first.Steps {
			t.Fatalf("DropLast leaves %d of %d steps", steps, first.Steps)
		}
	}
}

func TestDividedTreesKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := drawOptions(t)
		lengths, groups, shared := drawTrees(t, opts.MaxTokens*3/2)
		lengths, opts.Groups, opts.Shared = append(lengths, 1), append(groups, -1), append(shared, 0)
		opts.DivideGroups, opts.TooLong = true, pack.TooLongDrop
		if rapid.IntRange(0, 3).Draw(t, "padded") == 0 {
			opts.Layout, opts.Shared = pack.LayoutPadded, nil
		}
		keepsPromises(t, lengths, opts)
	})
}

func TestWholeTreesKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := drawOptions(t)
		lengths, groups, shared := drawTrees(t, opts.MaxTokens)
		lengths, opts.Groups, opts.Shared = append(lengths, 1), append(groups, -1), append(shared, 0)
		opts.MaxSamples, opts.TooLong = 0, pack.TooLongDrop
		keepsPromises(t, lengths, opts)
	})
}

// drawLongTail draws samples of all sizes up to somewhat more than a round, or trees of such.
func drawLongTail(t *rapid.T) ([]int32, pack.Options) {
	opts := drawOptions(t)
	opts.ContextParallel, opts.TooLong = true, pack.TooLongDrop
	longest := max(1, opts.MaxTokens*opts.Ranks*rapid.IntRange(1, 6).Draw(t, "quarters")/4)
	lengths, groups, shared := drawTrees(t, longest)
	lengths = append(lengths, 1)
	switch rapid.SampledFrom([]string{"samples", "samples", "groups", "trees"}).Draw(t, "items") {
	case "samples":
		opts.TooLong = rapid.SampledFrom([]pack.TooLong{pack.TooLongTruncate, pack.TooLongDrop, pack.TooLongSplit}).Draw(t, "too long")
		opts.MaxLength = rapid.SampledFrom([]int{0, 0, longest/2 + 1}).Draw(t, "max length")
		for i := range rapid.IntRange(0, 100).Draw(t, "short samples") {
			lengths = append(lengths, int32(1+i*7919%opts.MaxTokens/3))
		}
	case "trees":
		opts.Shared = append(shared, 0)
		fallthrough
	case "groups":
		opts.Groups = append(groups, -1)
		opts.DivideGroups = opts.MaxSamples > 0 || rapid.Bool().Draw(t, "divide")
	}
	return lengths, opts
}

func TestCutPlansKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawLongTail(t)
		keepsPromises(t, lengths, opts)
		if s := mustPlan(t, lengths, opts).Summary; s.Busy > s.MaxBusy || s.MaxBusy > 1.000001 {
			t.Fatalf("busy is %v, and its bound %v", s.Busy, s.MaxBusy)
		}
	})
}
