package pack_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

// withImages gives about half of the rows images, at a cost that may outweigh all else.
func withImages(rng *rand.Rand, lengths []int32, opts pack.Options) pack.Options {
	opts.Images = make([]pack.Images, len(lengths))
	for row, length := range lengths {
		start := rng.Int32N(length + 1)
		opts.Images[row] = pack.Images{Start: start, Tokens: rng.Int32N(2) * rng.Int32N(length-start+1)}
	}
	opts.Layout, opts.Attention, opts.HiddenSize = pack.LayoutPacked, "", 0
	opts.Cost = pack.Cost{Token: 1000, Square: 1, Image: []int64{0, 700, 1 << 20}[rng.IntN(3)]}
	return opts
}

func TestImagesKeepThePromisesOfAnEpoch(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		lengths, opts = drawFeatures(t, lengths, opts)
		rng := rand.New(rand.NewPCG(opts.Seed, 1))
		opts = withImages(rng, lengths, opts)
		if opts.Groups == nil && opts.GroupSize == 0 && opts.Align == 1 && opts.TooLong != pack.TooLongSplit {
			for _, length := range lengths {
				opts.Common = append(opts.Common, min(length, int32(opts.MaxTokens/4)))
			}
		}
		first := mustPlan(t, lengths, opts).Summary
		opts.Cost.Image = 12345
		if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Steps {
			t.Fatalf("%d steps, then %d", first.Steps, later.Steps)
		}
	})
}

func TestImagesKeepThePromisesOfATimedStep(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		lengths, opts := randomTimedJob(rng, 1+rng.IntN(80), 1+rng.IntN(9))
		if plan := mustStep(t, lengths, withImages(rng, lengths, opts)); plan.Summary.Samples != len(lengths) {
			t.Fatalf("%+v", plan.Summary)
		}
	})
}

func TestRanksGetEqualSharesOfTheImages(t *testing.T) {
	lengths := slices.Repeat([]int32{100}, 16)
	opts := pack.Options{MaxTokens: 400, Ranks: 4, Cost: pack.Cost{Token: 1, Image: 4}}
	opts.Images = append(slices.Repeat([]pack.Images{{Start: 5, Tokens: 75}}, 8), make([]pack.Images, 8)...)
	timed := opts
	timed.Prefixes = make([]int32, len(lengths))
	for seed := range uint64(5) {
		opts.Seed = seed
		_, ofEpoch := mustPlan(t, lengths, opts).Loads(opts)
		_, ofStep := mustStep(t, lengths, timed).Loads(timed)
		if want := slices.Repeat([]int64{400 + 2*75*4}, 4); !slices.Equal(ofEpoch, want) || !slices.Equal(ofStep, want) {
			t.Fatalf("the batches cost %v in an epoch, and %v in a step", ofEpoch, ofStep)
		}
	}
}

func TestASharedImageIsPaidForOnce(t *testing.T) {
	lengths := []int32{100, 100}
	opts := pack.Options{MaxTokens: 200, Ranks: 1, Cost: pack.Cost{Token: 1000}, Prefixes: []int32{0, 90}}
	opts.Images = []pack.Images{{Start: 5, Tokens: 60}, {Start: 5, Tokens: 60}}
	without := mustStep(t, lengths, opts).Summary.Time
	opts.Cost.Image = 7
	if added := mustStep(t, lengths, opts).Summary.Time - without; added != 7*60 {
		t.Fatalf("the image adds %d", added)
	}
}

func TestImagesThatDoNotBelongToTheRowsAreRefused(t *testing.T) {
	for want, opts := range map[string]pack.Options{
		"2 entries of images for 1 samples": {Images: make([]pack.Images, 2)},
		"must lie within its 10 tokens":     {Images: []pack.Images{{Start: 5, Tokens: 6}}},
		"only in whole, packed samples":     {Images: make([]pack.Images, 1), Layout: pack.LayoutPadded},
	} {
		opts.MaxTokens, opts.Ranks = 10, 1
		if _, err := pack.NewPlan([]int32{10}, opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
