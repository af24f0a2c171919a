package pack_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

func TestACommonPrefixKeepsThePromisesOfAnEpoch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := drawOptions(t, 1, 6, 100, 4096)
		opts.TooLong = rapid.SampledFrom([]pack.TooLong{pack.TooLongTruncate, pack.TooLongDrop}).Draw(t, "too long")
		rng := rand.New(rand.NewPCG(opts.Seed, 1))
		lengths, prefix := []int32{1}, rng.Int32N(int32(opts.MaxTokens)+2)
		opts.Common = []int32{0}
		for range rng.IntN(200) {
			common := []int32{prefix, prefix, prefix, prefix, 0, rng.Int32N(prefix + 1)}[rng.IntN(6)]
			lengths, opts.Common = append(lengths, common+rng.Int32N(int32(opts.MaxTokens)/4+2)), append(opts.Common, common)
		}
		first := mustPlan(t, lengths, opts)
		if tokens, _ := first.Loads(opts); slices.Max(tokens) > int64(opts.MaxTokens) {
			t.Fatalf("a batch computes %d tokens", slices.Max(tokens))
		}
		opts.Epoch, opts.Cost = 3, drawCost(t)
		if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Summary.Steps {
			t.Fatalf("%d steps, then %d", first.Summary.Steps, later.Steps)
		}
		opts.Common = nil
		s, plain := first.Summary, mustPlan(t, lengths, opts).Summary
		if s.Tokens+s.SharedTokens != plain.Tokens || s.EmptySamples != plain.EmptySamples ||
			s.TooLongSamples != plain.TooLongSamples || s.TooLongTokensLost != plain.TooLongTokensLost {
			t.Fatalf("%+v, and without the prefix %+v", s, plain)
		}
	})
}

func TestCheckFindsABatchThatLacksItsCommonPrefix(t *testing.T) {
	lengths, opts := []int32{8, 8, 8}, pack.Options{MaxTokens: 12, Ranks: 1, Common: []int32{6, 6, 6}}
	plan := mustPlan(t, lengths, opts)
	opts.Common[1] = 5
	if err := pack.Check(lengths, opts, plan); err == nil || !strings.Contains(err.Error(), "over budget with 13 tokens") {
		t.Errorf("got %v", err)
	}
}
