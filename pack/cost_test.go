package pack_test

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

func TestCostsAccountForTheSummary(t *testing.T) {
	lengths := make([]int32, 4000)
	for i := range lengths {
		lengths[i] = int32(1 + i*i%1499)
	}
	for _, opts := range []pack.Options{
		{MaxTokens: 2048, Ranks: 4, HiddenSize: 16},
		{MaxTokens: 1024, Ranks: 4, HiddenSize: 16, Align: 64, TooLong: pack.TooLongSplit},
		{MaxTokens: 4096, Ranks: 4, Attention: pack.AttentionLinear, GroupSize: 2},
		{MaxTokens: 4096, Ranks: 4, Cost: pack.Cost{Sample: 9000, Token: 100, Square: 1, Windowed: 3, Window: 256}},
	} {
		plan, err := pack.NewPlan(lengths, opts)
		if err != nil {
			t.Fatal(err)
		}
		planned, unbalanced, err := pack.Costs(lengths, opts, plan)
		if err != nil {
			t.Fatal(err)
		}
		measure := func(costs []int64) (total, time float64) {
			for step := range slices.Chunk(costs, opts.Ranks) {
				time += float64(slices.Max(step))
				for _, cost := range step {
					total += float64(cost)
				}
			}
			return total, time
		}
		total, time := measure(planned)
		same, longer := measure(unbalanced)
		s := plan.Summary
		if total != same || math.Abs(total/time/4-s.Busy) > 1e-9 || math.Abs(longer/time-s.GainOverUnbalanced) > 0.02 {
			t.Errorf("%+v: costs of %v and %v take %v and %v, but the summary is %+v", opts, total, same, time, longer, s)
		}
	}
}

func TestEachTermOfACost(t *testing.T) {
	lengths := []int32{3, 9} // aligned to 4 and 10
	opts := pack.Options{MaxTokens: 10, Ranks: 1, Align: 2, Order: pack.OrderGiven}
	for cost, want := range map[pack.Cost][]int64{
		{}:                       {6*4096*4 + 16, 6*4096*10 + 100},
		{Sample: 7}:              {7, 7},
		{Token: 3, Square: 2}:    {12 + 32, 30 + 200},
		{Windowed: 1, Window: 6}: {16, 2*6*10 - 36},
	} {
		opts.Cost = cost
		if got, _, err := pack.Costs(lengths, opts, mustPlan(t, lengths, opts)); err != nil || !slices.Equal(got, want) {
			t.Errorf("%+v: got %v, %v, want %v", cost, got, err, want)
		}
	}
}
