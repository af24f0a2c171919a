package pack_test

import (
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

func TestAStepHasNoMoreBatchesThanAnEpoch(t *testing.T) {
	rng := rand.New(rand.NewPCG(8, 8))
	for range 200 {
		opts := pack.Options{MaxTokens: 100 + rng.IntN(400), Ranks: 1 + rng.IntN(8), GroupSize: 1 + rng.IntN(2), MaxSamples: 2 * rng.IntN(5)}
		opts.Layout = []pack.Layout{pack.LayoutPacked, pack.LayoutPadded}[rng.IntN(2)]
		lengths := make([]int32, opts.GroupSize*(1+rng.IntN(100)))
		for i := range lengths {
			lengths[i] = 1 + rng.Int32N(50)
		}
		epoch, err := pack.NewPlan(lengths, opts)
		if err != nil {
			t.Fatal(err)
		}
		step, err := pack.NewStep(lengths, opts)
		if err != nil {
			t.Fatal(err)
		}
		opts.Accum = step.Accum
		if err := pack.Check(lengths, opts, step); err != nil || step.Summary.Steps != 1 || step.Accum != epoch.Summary.Steps {
			t.Fatalf("%+v: %d batches a rank for %d steps, %v", opts, step.Accum, epoch.Summary.Steps, err)
		}
	}
}
