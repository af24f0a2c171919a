package offload_test

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/offload"
)

// mustPlan returns a checked plan.
func mustPlan(t rapid.TB, trace offload.Trace, opts offload.Options) *offload.Plan {
	t.Helper()
	plan, err := offload.NewPlan(trace, opts)
	if err == nil {
		err = offload.Check(trace, opts, plan)
	}
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func drawTrace(t *rapid.T, sizes *rapid.Generator[int64], tensors, steps int) offload.Trace {
	trace := offload.Trace{Tensors: map[string]int64{}}
	var names []string
	for i, size := range rapid.SliceOfN(sizes, tensors/2, tensors).Draw(t, "sizes") {
		names = append(names, fmt.Sprint("t", i))
		trace.Tensors[names[i]] = size
	}
	trace.Steps = rapid.SliceOfN(rapid.SliceOfN(rapid.SampledFrom(names), 0, 3), 1, steps).Draw(t, "steps")
	if rapid.Bool().Draw(t, "has writes") {
		trace.Writes, trace.Overwrites = drawSubsets(t, trace.Steps, "write"), drawSubsets(t, trace.Steps, "overwrite")
	}
	if rapid.Bool().Draw(t, "has work") {
		trace.Work = rapid.SliceOfN(rapid.Int64Range(0, 3), len(trace.Steps), len(trace.Steps)).Draw(t, "work")
	}
	return trace
}

// drawSubsets draws some of each step's tensors.
func drawSubsets(t *rapid.T, steps [][]string, label string) [][]string {
	subsets := make([][]string, len(steps))
	for i, names := range steps {
		for _, name := range names {
			if rapid.SampledFrom([]bool{false, false, true}).Draw(t, label) {
				subsets[i] = append(subsets[i], name)
			}
		}
	}
	return subsets
}

// needs returns the bytes that each step reads, and those that any does.
func needs(trace offload.Trace, align int64) (steps []int64, all int64) {
	sum := func(names []string) (bytes int64) {
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			bytes += (trace.Tensors[name] + align - 1) / align * align
		}
		return bytes
	}
	for _, names := range trace.Steps {
		steps = append(steps, sum(names))
	}
	return steps, sum(slices.Concat(trace.Steps...))
}

func TestEveryPlanRuns(t *testing.T) {
	sizes := rapid.OneOf(rapid.Int64Range(0, 4), rapid.Int64Range(500, 5000), rapid.Int64Range(1000, 1002))
	rapid.Check(t, func(t *rapid.T) {
		trace := drawTrace(t, sizes, 12, 30)
		opts := offload.Options{
			Align:    rapid.SampledFrom([]int64{1, 3, 64}).Draw(t, "align"),
			Prefetch: rapid.SampledFrom([]int{0, 1, 3, 100, offload.AutoPrefetch}).Draw(t, "prefetch"),
		}
		steps, all := needs(trace, opts.Align)
		least := slices.Max(steps)
		opts.Budget = rapid.Int64Range(max(least, 1), all+1).Draw(t, "budget")

		plan := mustPlan(t, trace, opts)
		s := plan.Summary
		switch {
		case s.MovedBytes() != s.BestBytes || s.BestBytes > min(s.BeladyBytes, s.FIFOBytes, s.StaticBytes):
			t.Fatalf("the default is not the best: %+v", s)
		case opts.Budget >= all && s.PinnedBytes != s.TensorBytes:
			t.Fatalf("everything fits, yet %+v", s)
		case s.MinBudget != least:
			t.Fatalf("the least budget is %d: %+v", least, s)
		case s.Seconds < s.ComputeSeconds || s.Seconds > (s.LoadSeconds+s.StoreSeconds+s.ComputeSeconds)*1.0001:
			t.Fatalf("impossible time: %+v", s)
		case !reflect.DeepEqual(plan, mustPlan(t, trace, opts)):
			t.Fatal("a second plan differs")
		}
		for policy, want := range map[offload.Policy]int64{offload.PolicyBelady: s.BeladyBytes, offload.PolicyFIFO: s.FIFOBytes} {
			opts.Policy = policy
			if got := mustPlan(t, trace, opts).Summary.MovedBytes(); got != want {
				t.Fatalf("%s moves %d, but the summary said %d", policy, got, want)
			}
		}

		if opts.Budget = least - 1; opts.Budget > 0 {
			_, err := offload.NewPlan(trace, opts)
			if e, ok := errors.AsType[*offload.BudgetError](err); !ok || e.Minimum != least || e.Step != slices.Index(steps, least) {
				t.Fatalf("steps need %d, but got %v", steps, err)
			}
		}
	})
}
