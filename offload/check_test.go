package offload_test

import (
	"math"
	"strings"
	"testing"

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
