package pack_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

func defaultCost(length int32) float64 { return float64(length) * (6*4096 + float64(length)) }

// batchLengths returns the lengths in each batch of a plan.
func batchLengths(plan *pack.Plan) (batches [][]int32) {
	for b := range len(plan.Offsets) - 1 {
		batches = append(batches, plan.Lengths[plan.Offsets[b]:plan.Offsets[b+1]])
	}
	return batches
}

// measurePadded returns the share of padding in some rectangles, and the busy share when they go
// to ranks in turn.
func measurePadded(batches [][]int32, ranks, accum int) (padding, busy float64) {
	var tokens, area, useful, time float64
	for step := range slices.Chunk(batches, ranks*accum) {
		costs := make([]float64, ranks)
		for b, batch := range step {
			width := slices.Max(batch)
			for _, length := range batch {
				tokens, area = tokens+float64(length), area+float64(width)
				useful, costs[b%ranks] = useful+defaultCost(length), costs[b%ranks]+defaultCost(width)
			}
		}
		time += slices.Max(costs)
	}
	return 1 - tokens/area, useful / time / float64(ranks)
}

// sortedBatches is the usual way: sort by length, fill the budget, and shuffle the batches.
func sortedBatches(lengths []int32, budget int) (batches [][]int32) {
	for rest := slices.Sorted(slices.Values(lengths)); len(rest) > 0; {
		first := max(0, len(rest)-budget/int(rest[len(rest)-1]))
		batches, rest = append(batches, rest[first:]), rest[:first]
	}
	rand.New(rand.NewPCG(3, 4)).Shuffle(len(batches), func(i, j int) { batches[i], batches[j] = batches[j], batches[i] })
	return batches
}

func TestPaddedQuality(t *testing.T) {
	for _, c := range []struct {
		name                 string
		lengths              []int32
		budget, ranks, accum int
		padding, busy        float64
	}{
		{"roomy", logNormal(6000, 900, 0.8, 2048), 32768, 8, 1, 0.015, 0.975},
		{"tight", logNormal(6000, 900, 0.8, 2048), 2560, 8, 1, 0.005, 0.99},
		{"long tail", logNormal(12000, 6000, 1.2, 131072), 131072, 8, 1, 0.015, 0.975},
		{"long tail, accumulated", logNormal(12000, 6000, 1.2, 131072), 131072, 8, 4, 0.015, 0.98},
		{"few steps", logNormal(600, 900, 0.8, 8192), 32768, 8, 1, 0.07, 0.9},
		{"repeated patterns", logNormal(200_000, 150, 0.8, 512), 2048, 8, 1, 0.002, 0.993},
	} {
		t.Run(c.name, func(t *testing.T) {
			plan := mustPlan(t, c.lengths, pack.Options{MaxTokens: c.budget, Ranks: c.ranks, Accum: c.accum, Layout: pack.LayoutPadded})
			s := plan.Summary
			padding, busy := measurePadded(batchLengths(plan), c.ranks, c.accum)
			sortedPadding, sortedBusy := measurePadded(sortedBatches(c.lengths, c.budget), c.ranks, c.accum)
			if s.Steps != s.MinSteps {
				t.Errorf("%d steps for a lower bound of %d", s.Steps, s.MinSteps)
			}
			if padding > min(c.padding, sortedPadding+0.01) || busy < max(c.busy, sortedBusy) {
				t.Errorf("padding %.4f and busy %.4f, where sorted batches have %.4f and %.4f", padding, busy, sortedPadding, sortedBusy)
			}
			if math.Abs(padding-s.Padding) > 1e-9 || math.Abs(busy-s.Busy) > 1e-9 || math.Abs(busy/sortedBusy/s.GainOverUnbalanced-1) > 0.1 {
				t.Errorf("padding %.4f, busy %.4f and gain %.2f are reported as %+v", padding, busy, busy/sortedBusy, s)
			}
			if got := trend(c.lengths, plan); math.Abs(got) > 3/math.Sqrt(float64(s.Steps)) {
				t.Errorf("lengths have a trend of %.2f", got)
			}
		})
	}
}

func TestPaddingWithinGroupsIsCounted(t *testing.T) {
	plan := mustPlan(t, logNormal(4000, 300, 0.5, 1024), pack.Options{MaxTokens: 8192, Ranks: 4, GroupSize: 4, Layout: pack.LayoutPadded})
	padding, busy := measurePadded(batchLengths(plan), 4, 1)
	if s := plan.Summary; s.Steps != s.MinSteps || math.Abs(padding-s.Padding) > 1e-9 || math.Abs(busy-s.Busy) > 1e-9 {
		t.Errorf("padding %.4f and busy %.4f are reported as %+v", padding, busy, s)
	}
}

func TestDistinctLengthsFindNewRectangles(t *testing.T) {
	for _, n := range []int32{60, 2000} {
		var lengths []int32
		for l := range n {
			lengths = append(lengths, l+1)
		}
		opts := pack.Options{MaxTokens: 4 * int(n), Ranks: 2, Layout: pack.LayoutPadded}
		first := batchLengths(mustPlan(t, lengths, opts))
		opts.Epoch++
		again := 0
		for _, batch := range batchLengths(mustPlan(t, lengths, opts)) {
			slices.Sort(batch)
			if slices.ContainsFunc(first, func(old []int32) bool { return slices.Equal(slices.Sorted(slices.Values(old)), batch) }) {
				again++
			}
		}
		if again > len(first)/2 || n > 1000 && again > len(first)/10 {
			t.Errorf("%d lengths: %d of %d batches recur in the next epoch", n, again, len(first))
		}
	}
}

// divisions calls visit with every way to share the items among any number of batches.
func divisions(items, batches [][]int32, visit func(batches [][]int32)) {
	if len(items) == 0 {
		visit(batches)
		return
	}
	for b, old := range batches {
		batches[b] = slices.Concat(old, items[0])
		divisions(items[1:], batches, visit)
		batches[b] = old
	}
	divisions(items[1:], append(slices.Clone(batches), items[0]), visit)
}

func TestRectanglesAgainstTheOptimum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := pack.Options{MaxTokens: rapid.IntRange(60, 150).Draw(t, "budget"), Ranks: 1, Layout: pack.LayoutPadded}
		smallest := rapid.IntRange(1, 3).Draw(t, "smallest group")
		largest := rapid.IntRange(smallest, 3).Draw(t, "largest group")
		groups := rapid.SliceOfN(rapid.SliceOfN(rapid.Int32Range(1, 20), smallest, largest), 1, 7).Draw(t, "groups")
		for label, group := range groups {
			opts.Groups = append(opts.Groups, slices.Repeat([]int32{int32(label)}, len(group))...)
		}
		optimum := len(groups)
		divisions(groups, nil, func(batches [][]int32) {
			if !slices.ContainsFunc(batches, func(b []int32) bool { return len(b)*int(slices.Max(b)) > opts.MaxTokens }) {
				optimum = min(optimum, len(batches))
			}
		})
		s := mustPlan(t, slices.Concat(groups...), opts).Summary
		if s.MinSteps > optimum || smallest == largest && s.Steps != s.MinSteps {
			t.Fatalf("bound %d, optimum %d, plan %d", s.MinSteps, optimum, s.Steps)
		}
	})
}

func TestOneRectangleARankIsOptimal(t *testing.T) {
	costliest := func(batches [][]int32) (cost float64) {
		for _, b := range batches {
			cost = max(cost, float64(len(b))*defaultCost(slices.Max(b)))
		}
		return cost
	}
	rapid.Check(t, func(t *rapid.T) {
		opts := pack.Options{MaxTokens: math.MaxInt32, Ranks: rapid.IntRange(1, 4).Draw(t, "ranks"), Layout: pack.LayoutPadded}
		lengths := rapid.SliceOfN(rapid.Int32Range(1, 9000), 1, 8).Draw(t, "lengths")
		optimum := math.Inf(1)
		divisions(slices.Collect(slices.Chunk(lengths, 1)), nil, func(batches [][]int32) {
			if len(batches) <= opts.Ranks {
				optimum = min(optimum, costliest(batches))
			}
		})
		plan, err := pack.NewStep(lengths, opts)
		if err != nil {
			t.Fatal(err)
		}
		if got := costliest(batchLengths(plan)); plan.Accum != 1 || got != optimum {
			t.Fatalf("%d batches a rank that cost up to %v, where one could cost %v", plan.Accum, got, optimum)
		}
	})
}
