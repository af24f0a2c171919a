package pack_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

func logNormal(n int, median, sigma float64, longest int32) []int32 {
	rng := rand.New(rand.NewPCG(1, 2))
	lengths := make([]int32, n)
	for i := range lengths {
		lengths[i] = min(longest, 1+int32(median*math.Exp(sigma*rng.NormFloat64())))
	}
	return lengths
}

// busy works out the busy share from the plan alone.
func busy(lengths []int32, plan *pack.Plan, hidden float64) float64 {
	var work, time float64
	for step := range plan.Summary.Steps {
		costs := make([]float64, plan.Ranks)
		for b := range plan.Ranks * plan.Accum {
			for _, row := range plan.Batch(step, b/plan.Ranks, b%plan.Ranks) {
				cost := float64(lengths[row]) * (6*hidden + float64(lengths[row]))
				costs[b%plan.Ranks] += cost
				work += cost
			}
		}
		time += slices.Max(costs)
	}
	return work / time / float64(plan.Ranks)
}

// sharedPairs returns the share of one plan's pairs of batch-mates that another has too.
func sharedPairs(a, b *pack.Plan) float64 {
	batchOf := map[int32]int{}
	for i := range len(b.Offsets) - 1 {
		for _, row := range b.Samples[b.Offsets[i]:b.Offsets[i+1]] {
			batchOf[row] = i
		}
	}
	var pairs, shared float64
	for i := range len(a.Offsets) - 1 {
		met := map[int]float64{}
		for n, row := range a.Samples[a.Offsets[i]:a.Offsets[i+1]] {
			pairs, shared = pairs+float64(n), shared+met[batchOf[row]]
			met[batchOf[row]]++
		}
	}
	return shared / pairs
}

// trend returns the correlation between a sample's length and its place in the epoch.
func trend(lengths []int32, plan *pack.Plan) float64 {
	var x, y, xx, yy, xy float64
	for i, row := range plan.Samples {
		place, l := float64(i), math.Log(float64(lengths[row]))
		x, y, xx, yy, xy = x+place, y+l, xx+place*place, yy+l*l, xy+place*l
	}
	n := float64(len(plan.Samples))
	return (n*xy - x*y) / math.Sqrt((n*xx-x*x)*(n*yy-y*y))
}

func TestQuality(t *testing.T) {
	for _, c := range []struct {
		name    string
		lengths []int32
		opts    pack.Options
		extra   float64 // steps beyond the lower bound, as a share of it
		busy    float64
	}{
		{"roomy", logNormal(6000, 900, 0.8, 2048), pack.Options{MaxTokens: 32768, Ranks: 8}, 0, 0.998},
		{"tight", logNormal(6000, 900, 0.8, 2048), pack.Options{MaxTokens: 2560, Ranks: 8}, 0.01, 0.993},
		{"two or three a batch", logNormal(9000, 2800, 0.3, 4096), pack.Options{MaxTokens: 8192, Ranks: 8}, 0.03, 0.993},
		{"long tail", logNormal(12000, 6000, 1.2, 131072), pack.Options{MaxTokens: 131072, Ranks: 8}, 0, 0.985},
		{"long tail, accumulated", logNormal(12000, 6000, 1.2, 131072), pack.Options{MaxTokens: 131072, Ranks: 8, Accum: 4}, 0, 0.985},
		{"small model", logNormal(9000, 200, 1, 4096), pack.Options{MaxTokens: 4096, Ranks: 4, HiddenSize: 128}, 0, 0.99},
		{"both caps bind", logNormal(9000, 200, 1, 2048), pack.Options{MaxTokens: 2048, Ranks: 4, MaxSamples: 7}, 0.01, 0.99},
		{"repeated patterns", logNormal(200_000, 150, 0.8, 512), pack.Options{MaxTokens: 512, Ranks: 8}, 0.001, 0.993},
	} {
		t.Run(c.name, func(t *testing.T) {
			plan := mustPlan(t, c.lengths, c.opts)
			s := plan.Summary
			if float64(s.Steps) > float64(s.MinSteps)*(1+c.extra) {
				t.Errorf("%d steps for a lower bound of %d", s.Steps, s.MinSteps)
			}
			hidden := 4096.0
			if c.opts.HiddenSize != 0 {
				hidden = float64(c.opts.HiddenSize)
			}
			if got := busy(c.lengths, plan, hidden); got < c.busy || math.Abs(got-s.Busy) > 1e-9 {
				t.Errorf("busy %.4f, reported as %.4f, want at least %.4f", got, s.Busy, c.busy)
			}
			if got := trend(c.lengths, plan); math.Abs(got) > 2/math.Sqrt(float64(s.Steps)) {
				t.Errorf("lengths have a trend of %.2f", got)
			}
			c.opts.Epoch++
			if got := sharedPairs(plan, mustPlan(t, c.lengths, c.opts)); got > 0.15 {
				t.Errorf("%.0f%% of batch-mates meet again in the next epoch", 100*got)
			}
		})
	}
}

func TestRoomyBatchesAreBalancedForAnyModel(t *testing.T) {
	lengths := logNormal(6000, 900, 0.8, 2048)
	plan := mustPlan(t, lengths, pack.Options{MaxTokens: 32768, Ranks: 8})
	for _, hidden := range []float64{0, 1e9} {
		if got := busy(lengths, plan, hidden); got < 0.998 {
			t.Errorf("busy %.4f at hidden size %g", got, hidden)
		}
	}
}

// Batches whose costs hardly differ must not be sorted into steps of long and of short samples.
func TestLikeCostsStayMixed(t *testing.T) {
	lengths := slices.Concat(slices.Repeat([]int32{256}, 800), slices.Repeat([]int32{32}, 6400))
	plan := mustPlan(t, lengths, pack.Options{MaxTokens: 256, Ranks: 8})
	unmixed := 0
	for step := range plan.Summary.Steps {
		if n := plan.Offsets[8*step+8] - plan.Offsets[8*step]; n == 8 || n == 64 {
			unmixed++
		}
	}
	if unmixed > plan.Summary.Steps/20 {
		t.Errorf("%d of %d steps hold only one length", unmixed, plan.Summary.Steps)
	}
}

func TestNoRankGetsMoreThanItsShare(t *testing.T) {
	lengths := logNormal(20_000, 2000, 1.2, 32768)
	for _, order := range []pack.Order{pack.OrderShuffled, pack.OrderGiven} {
		plan := mustPlan(t, lengths, pack.Options{MaxTokens: 32768, Ranks: 4, Order: order})
		counts := make([]int, plan.Ranks)
		for b := range len(plan.Offsets) - 1 {
			counts[b%plan.Ranks] += int(plan.Offsets[b+1] - plan.Offsets[b])
		}
		if slices.Max(counts) > slices.Min(counts)*115/100 {
			t.Errorf("%s order: samples by rank are %v", order, counts)
		}
	}
}

// Filling up the last step must not empty the first.
func TestGivenOrderStarvesNoStep(t *testing.T) {
	var lengths []int32
	for l := range int32(1000) {
		lengths = append(lengths, l+1)
	}
	plan := mustPlan(t, lengths, pack.Options{MaxTokens: 1000, Ranks: 1, Accum: 32, Order: pack.OrderGiven})
	if tokens := stepTokens(lengths, plan); slices.Min(tokens) < 32*500 {
		t.Errorf("the steps have %v tokens", tokens)
	}
}

func TestGainsOnAKnownCase(t *testing.T) {
	// Padded batches hold one sample each, so eight ranks need 250 steps, nearly all of which
	// hold a long one. Packed batches all cost the same, however they are assigned, and need 150.
	lengths := slices.Concat(slices.Repeat([]int32{100}, 1000), slices.Repeat([]int32{20}, 1000))
	s := mustPlan(t, lengths, pack.Options{MaxTokens: 100, Ranks: 8, Attention: pack.AttentionLinear}).Summary
	if math.Abs(s.GainOverPadded-250.0/150) > 0.02 || math.Abs(s.GainOverUnbalanced-1) > 1e-9 || s.Fill != 1 || s.Busy != 1 {
		t.Errorf("%+v", s)
	}
}

func BenchmarkNewPlan(b *testing.B) {
	chat, longTail := logNormal(10_000_000, 2000, 1, 2048), logNormal(10_000_000, 400, 1.4, 131072)
	for _, c := range []struct {
		name    string
		lengths []int32
		opts    pack.Options
	}{
		{"roomy", chat, pack.Options{MaxTokens: 32768, Ranks: 8}},
		{"tight", chat, pack.Options{MaxTokens: 4096, Ranks: 8}},
		{"long tail", longTail, pack.Options{MaxTokens: 131072, Ranks: 64}},
		{"given order", chat, pack.Options{MaxTokens: 32768, Ranks: 8, Order: pack.OrderGiven}},
		{"padded", chat, pack.Options{MaxTokens: 4096, Ranks: 8, Layout: pack.LayoutPadded}},
		{"padded long tail", longTail, pack.Options{MaxTokens: 131072, Ranks: 64, Layout: pack.LayoutPadded}},
		{"padded given order", chat, pack.Options{MaxTokens: 32768, Ranks: 8, Order: pack.OrderGiven, Layout: pack.LayoutPadded}},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				mustPlan(b, c.lengths, c.opts)
			}
		})
	}
}
