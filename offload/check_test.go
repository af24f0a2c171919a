package offload_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/offload"
)

func TestCheckFindsCorruption(t *testing.T) {
	trace := offload.Trace{
		Tensors: map[string]int64{"a": 40, "b": 29, "c": 30, "x": 2, "y": 2, "idle": 2},
		Steps:   [][]string{{"a", "x", "y"}, {"b"}, {"a"}, {"c"}},
	}
	opts := offload.Options{Budget: 80, Align: 2, Prefetch: 1}
	load := func(name string, offset int64, due int) []offload.Load {
		return []offload.Load{{Place: offload.Place{Tensor: name, Offset: offset}, Due: due}}
	}
	sound := func() *offload.Plan {
		return &offload.Plan{
			Resident: []offload.Place{{"a", 0}, {"c", 40}, {"x", 70}, {"y", 72}},
			Steps: []offload.Step{
				{Evict: []string{"c"}, Load: load("b", 40, 1)}, {},
				{Evict: []string{"b"}, Load: load("c", 40, 3)}, {},
			},
			Chunks:  [][]string{{"x", "y"}},
			Summary: offload.Summary{Loads: 2, LoadedBytes: 59, ArenaBytes: 74},
		}
	}
	if err := offload.Check(trace, opts, sound()); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		want    string
		corrupt func(*offload.Plan)
	}{
		{"3 steps", func(p *offload.Plan) { p.Steps = p.Steps[:3] }},
		{"not in the trace", func(p *offload.Plan) { p.Resident[0].Tensor = "z" }},
		{"outside the budget", func(p *offload.Plan) { p.Steps[0].Load[0].Offset = 52 }},
		{"outside the budget", func(p *offload.Plan) { p.Resident[0].Offset = -2 }},
		{"outside the budget", func(p *offload.Plan) { p.Resident[0].Offset = math.MaxInt64 - 1 }},
		{"not aligned", func(p *offload.Plan) { p.Resident[3].Offset = 73 }},
		{`start: "y" at 10 overlaps`, func(p *offload.Plan) { p.Resident[3].Offset = 10 }},
		{`"b" at 38 overlaps`, func(p *offload.Plan) { p.Steps[0].Load[0].Offset = 38 }},
		{`"b" at 42 overlaps`, func(p *offload.Plan) { p.Steps[0].Load[0].Offset = 42 }},
		{`"b" at 40 overlaps`, func(p *offload.Plan) { p.Steps[0].Evict = nil }},
		{"held twice", func(p *offload.Plan) { p.Steps[1].Load = load("x", 76, 1) }},
		{`"b" is read before`, func(p *offload.Plan) { p.Steps[0].Load = nil }},
		{`"b" is read before`, func(p *offload.Plan) { p.Steps[0].Load[0].Due = 2 }},
		{`step 3: "c" is evicted before`, func(p *offload.Plan) {
			p.Steps[3].Evict, p.Steps[3].Load = []string{"c"}, load("c", 40, 3)
		}},
		{`"idle" is evicted before`, func(p *offload.Plan) { p.Steps[1].Evict = []string{"idle"} }},
		{"cannot be due", func(p *offload.Plan) { p.Steps[0].Load[0].Due = 4 }},
		{"does not end where it began", func(p *offload.Plan) { p.Steps[3].Evict = []string{"a"} }},
		{"does not end where it began", func(p *offload.Plan) { p.Steps[3].Evict, p.Steps[3].Load = []string{"y"}, load("y", 76, 0) }},
		{"more tensors", func(p *offload.Plan) { p.Steps[1].Load = load("idle", 76, 1) }},
		{"in its chunk", func(p *offload.Plan) { p.Resident[3].Offset = 74 }},
		{"miscounts", func(p *offload.Plan) { p.Summary.LoadedBytes++ }},
		{"size of the arena", func(p *offload.Plan) { p.Summary.ArenaBytes-- }},
		{"lower bound", func(p *offload.Plan) { p.Summary.MinLoadedBytes = 60 }},
	} {
		plan := sound()
		c.corrupt(plan)
		if err := offload.Check(trace, opts, plan); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("want %q, got %v", c.want, err)
		}
	}
}

func TestCheckFindsCorruptedWrites(t *testing.T) {
	// One place serves all: w is updated and then read, and g is filled, read and later filled anew.
	trace := offload.Trace{
		Tensors:    map[string]int64{"w": 10, "g": 8},
		Steps:      [][]string{{"g"}, {"w"}, {"g"}, {"w"}},
		Writes:     [][]string{{}, {}, {}, {"w"}},
		Overwrites: [][]string{{"g"}, {}, {}, {}},
	}
	opts := offload.Options{Budget: 10}
	w, g := []string{"w"}, []string{"g"}
	load := func(name string, due int) []offload.Load {
		return []offload.Load{{Place: offload.Place{Tensor: name}, Due: due}}
	}
	sound := func() *offload.Plan {
		return &offload.Plan{
			Resident: []offload.Place{{Tensor: "w"}},
			Steps: []offload.Step{
				{Evict: w, Store: w, Load: load("g", 0), Blank: g},
				{Evict: g, Store: g, Load: load("w", 1)},
				{Evict: w, Load: load("g", 2)},
				{Evict: g, Load: load("w", 3)},
			},
			Summary: offload.Summary{Writes: true, Loads: 3, LoadedBytes: 28, Stores: 2, StoredBytes: 18, ArenaBytes: 10},
		}
	}
	if err := offload.Check(trace, opts, sound()); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		want    string
		corrupt func(*offload.Plan)
	}{
		{`step 2: "g" is read, but a write to it was lost`, func(p *offload.Plan) { p.Steps[1].Store = nil }},
		{`step 1: "w" is read, but a write to it was lost`, func(p *offload.Plan) { p.Steps[0].Store = nil }},
		{`step 2: "g" is read, but its load was blank`, func(p *offload.Plan) { p.Steps[2].Blank = g }},
		{`step 3: "w" is read, but its load was blank`, func(p *offload.Plan) { p.Steps[3].Blank = w }},
		{`"g" is stored without an eviction`, func(p *offload.Plan) { p.Steps[2].Store = g }},
		{`"g" is stored without an eviction`, func(p *offload.Plan) { p.Steps[1].Store = []string{"g", "g"} }},
		{`"w" is blank without a load`, func(p *offload.Plan) { p.Steps[0].Blank = w }},
		{"miscounts the loads", func(p *offload.Plan) { p.Summary.Loads, p.Summary.LoadedBytes = 4, 36 }},
		{"miscounts the stores", func(p *offload.Plan) { p.Summary.StoredBytes-- }},
		{"miscounts the stores", func(p *offload.Plan) { p.Summary.Stores++ }},
		{"whether the trace has writes", func(p *offload.Plan) { p.Summary.Writes = false }},
		{"moves less than its lower bound", func(p *offload.Plan) { p.Summary.MinMovedBytes = 47 }},
	} {
		plan := sound()
		c.corrupt(plan)
		if err := offload.Check(trace, opts, plan); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("want %q, got %v", c.want, err)
		}
	}
}

// This holds only if the checker misses no loss of data, and the planner makes no needless transfer.
func TestEveryTransferIsNeeded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trace := drawTrace(t, rapid.Int64Range(3, 12), 8, 20)
		steps, all := needs(trace, 1)
		opts := offload.Options{
			Budget:   rapid.Int64Range(max(slices.Max(steps), 1), all+1).Draw(t, "budget"),
			Prefetch: rapid.IntRange(0, 2).Draw(t, "prefetch"),
		}
		plan := mustPlan(t, trace, opts)
		for i, step := range plan.Steps {
			var corrupted []offload.Step
			for k := range step.Store {
				corrupted = append(corrupted, step)
				corrupted[k].Store = slices.Delete(slices.Clone(step.Store), k, k+1)
			}
			for _, load := range step.Load {
				if skipping := step; !slices.Contains(step.Blank, load.Tensor) {
					skipping.Blank = append(slices.Clone(step.Blank), load.Tensor)
					corrupted = append(corrupted, skipping)
				}
			}
			for _, plan.Steps[i] = range corrupted {
				if err := offload.Check(trace, opts, plan); err == nil || !strings.Contains(err.Error(), "is read, but") {
					t.Fatalf("with %+v for %+v at step %d, got %v", plan.Steps[i], step, i, err)
				}
			}
			plan.Steps[i] = step
		}
	})
}
