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
