package offload_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/offload"
)

// A fineTuning describes one optimizer step of AdamW on all weights of a transformer, in float32.
// A layer's update is deferred until the next forward pass loads the layer.
type fineTuning struct {
	layers, layer, embedding int64 // their number, and the bytes of weights
	tied                     bool  // the embedding is also the head
	passes                   int   // forward and backward, accumulating the gradient
	activations              int64 // the bytes that each layer saves for the backward pass, if offloaded
	compute                  time.Duration
}

var (
	smallModel = fineTuning{layers: 30, layer: 14_160_384, embedding: 113_246_208, tied: true, passes: 1, compute: 12 * time.Second}
	largeModel = fineTuning{layers: 36, layer: 771_785_728, embedding: 2_489_319_424, passes: 1, compute: 720 * time.Second}
)

func (f fineTuning) weights() []int64 {
	weights := append([]int64{f.embedding}, slices.Repeat([]int64{f.layer}, int(f.layers))...)
	if !f.tied {
		weights = append(weights, f.embedding)
	}
	return weights
}

func (f fineTuning) parameters() (count int64) {
	for _, bytes := range f.weights() {
		count += bytes / 4
	}
	return count
}

// trace cuts each gradient and each moment into equal pieces that are small beside the budget.
func (f fineTuning) trace(budget int64) offload.Trace {
	trace, weights := offload.Trace{Tensors: map[string]int64{}}, f.weights()
	step := func(work int64, tensors, writes, overwrites []string) {
		trace.Steps, trace.Work = append(trace.Steps, tensors), append(trace.Work, work)
		trace.Writes, trace.Overwrites = append(trace.Writes, writes), append(trace.Overwrites, overwrites)
	}
	tensor := func(bytes int64, name ...any) string {
		trace.Tensors[fmt.Sprint(name...)] = bytes
		return fmt.Sprint(name...)
	}
	pieces := func(kind string, layer int) (names []string) {
		count := (weights[layer]-1)/min(budget/32, 64<<20) + 1
		for i := range count {
			names = append(names, tensor(weights[layer]/count, kind, layer, i))
		}
		return names
	}
	update := func(layer int, w string) {
		m, v := pieces("m", layer), pieces("v", layer)
		for i, g := range pieces("g", layer) {
			step(0, []string{w, g, m[i], v[i]}, []string{w, m[i], v[i]}, nil)
		}
	}

	order := make([]int, f.layers+2) // the embedding, the layers and the head
	for i := range order {
		order[i] = i % len(weights)
	}
	updated, filled := map[int]bool{}, map[int]bool{}
	for range f.passes {
		saved := make([][]string, len(order))
		for i, layer := range order {
			w := tensor(weights[layer], "w", layer)
			if !updated[layer] {
				update(layer, w)
				updated[layer] = true
			}
			if f.activations > 0 {
				saved[i] = []string{tensor(f.activations, "page", i)}
			}
			step(int64(min(i, 1))*weights[layer], append([]string{w}, saved[i]...), nil, saved[i]) // a lookup takes no time
		}
		for i, layer := range slices.Backward(order) {
			step(int64(min(i, 1))*3*weights[layer], append([]string{fmt.Sprint("w", layer)}, saved[i]...), nil, nil)
			for _, g := range pieces("g", layer) {
				if g := []string{g}; filled[layer] {
					step(0, g, g, nil)
				} else {
					step(0, g, nil, g)
				}
			}
			filled[layer] = true
		}
	}
	return trace
}

// plan takes the budget as a share of the state, which is 16 bytes a parameter.
func (f fineTuning) plan(t testing.TB, percent int64) offload.Summary {
	budget := 16 * f.parameters() * percent / 100
	opts := offload.Options{Budget: budget, Align: 4096, Prefetch: offload.AutoPrefetch, Compute: f.compute}
	return mustPlan(t, f.trace(budget), opts).Summary
}

func TestTrainingInATenthOfItsState(t *testing.T) {
	s := smallModel.plan(t, 10)
	if moved := float64(s.MovedBytes()) / float64(smallModel.parameters()); moved > 34.5 {
		t.Errorf("moves %.1f bytes a parameter: %+v", moved, s)
	}
	// No computation precedes the update of the embedding, so most of its transfers cannot be hidden.
	if s.Seconds > 1.04*s.ComputeSeconds {
		t.Errorf("little overlap: %+v", s)
	}
}

func TestTrainingIsCloseToTheBound(t *testing.T) {
	accumulating, saving := smallModel, smallModel
	accumulating.passes, saving.activations = 4, 4_718_592
	for name, c := range map[string]struct {
		fineTuning
		within   float64 // of the bound
		slowdown float64 // with at least a quarter of the state
	}{
		"tied":        {smallModel, 1.11, 1.015},
		"accumulated": {accumulating, 1.15, 1.08},
		"activations": {saving, 1.11, 1.015},
		"large":       {largeModel, 1.1, 1.015},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for _, percent := range []int64{6, 25, 75} {
				s := c.plan(t, percent)
				if ratio := float64(s.MovedBytes()) / float64(s.MinMovedBytes); ratio > c.within {
					t.Errorf("at %d%% it moves %.3f times the bound, want at most %v", percent, ratio, c.within)
				}
				if percent >= 25 && s.Seconds > c.slowdown*s.ComputeSeconds {
					t.Errorf("at %d%% little overlaps: %+v", percent, s)
				}
			}
		})
	}
}

func TestTrainingRunsInOneLayerAndThreePieces(t *testing.T) {
	f := fineTuning{layers: 4, layer: 29 << 20, embedding: 29 << 20, passes: 1}
	const budget = 32 << 20
	s := mustPlan(t, f.trace(budget), offload.Options{Budget: budget, Align: 4096, Prefetch: offload.AutoPrefetch}).Summary
	if s.MinBudget != budget || s.MovedBytes() > 36*f.parameters() {
		t.Errorf("moves %d bytes for %d parameters: %+v", s.MovedBytes(), f.parameters(), s)
	}
}

func TestWorkSaysWhichStepsHideALoad(t *testing.T) {
	// Only while a runs is there room for the next load.
	trace := offload.Trace{Tensors: map[string]int64{"a": 10, "b": 90, "c": 100}, Steps: [][]string{{"a"}, {"b"}, {"c"}}}
	opts := offload.Options{Budget: 100, Prefetch: 1, Bandwidth: 10, Compute: 9 * time.Second}
	for seconds, work := range map[float64][]int64{20: {1, 0, 0}, 29: {0, 0, 1}} {
		trace.Work = work
		if s := mustPlan(t, trace, opts).Summary; s.Seconds != seconds {
			t.Errorf("with work %v an iteration takes %v seconds, want %v", work, s.Seconds, seconds)
		}
	}
}
