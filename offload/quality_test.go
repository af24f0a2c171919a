package offload_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/offload"
)

// A network builds the traces of transformers.
type network struct{ offload.Trace }

func newNetwork() network { return network{offload.Trace{Tensors: map[string]int64{}}} }

// add returns steps that read new tensors one by one.
func (n network) add(sizes ...int64) (steps [][]string) {
	for _, size := range sizes {
		name := fmt.Sprint("w", len(n.Tensors))
		n.Tensors[name], steps = size, append(steps, []string{name})
	}
	return steps
}

func (n network) layers(count int) (layers [][][]string) {
	for range count {
		layers = append(layers, n.add(4<<10, 8<<20, 2<<20, 2<<20, 8<<20, 4<<10, 28<<20, 28<<20, 28<<20))
	}
	return layers
}

func decoding() offload.Trace {
	n := newNetwork()
	n.Steps = slices.Concat(n.add(200<<20), slices.Concat(n.layers(16)...), n.add(200<<20))
	return n.Trace
}

func checkpointedTraining() offload.Trace {
	n := newNetwork()
	layers := n.layers(12)
	n.Steps = slices.Concat(layers...)
	for _, layer := range slices.Backward(layers) {
		n.Steps = append(n.Steps, layer...)
		slices.Reverse(layer)
		n.Steps = append(n.Steps, layer...)
	}
	return n.Trace
}

func translation() offload.Trace {
	n := newNetwork()
	n.Steps = slices.Concat(slices.Concat(n.layers(8)...), slices.Repeat(slices.Concat(n.layers(10)...), 5))
	return n.Trace
}

func irregular() offload.Trace {
	n, rng := newNetwork(), rand.New(rand.NewPCG(1, 2))
	var tensors [][]string
	for range 60 {
		tensors = append(tensors, n.add(1<<20+rng.Int64N(15<<20))...)
	}
	for range 400 {
		n.Steps = append(n.Steps, tensors[rng.IntN(1+rng.IntN(len(tensors)))])
	}
	return n.Trace
}

func TestCloseToTheBound(t *testing.T) {
	for name, c := range map[string]struct {
		trace   offload.Trace
		percent int64 // of the weights, as the budget
		within  float64
	}{
		"decoding":    {decoding(), 50, 1.005},
		"training":    {checkpointedTraining(), 40, 1.005},
		"translation": {translation(), 60, 1.005},
		"irregular":   {irregular(), 50, 1.22},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, all := needs(c.trace, 1)
			budget := all * c.percent / 100
			s := mustPlan(t, c.trace, offload.Options{Budget: budget}).Summary
			if ratio := float64(s.LoadedBytes) / float64(s.MinLoadedBytes); ratio > c.within {
				t.Errorf("loads %.4f times the bound, want at most %v", ratio, c.within)
			}
			if s.ArenaBytes < budget*98/100 {
				t.Errorf("uses %d bytes of %d", s.ArenaBytes, budget)
			}
		})
	}
}

// Six of the decoder's tensors take turns in three places, and the encoder needs all three. Streaming
// them through one place costs four loads a token. Belady's rule saves two in every five tokens.
func TestEqualTensorsTakeTurnsInSeveralPlaces(t *testing.T) {
	n := newNetwork()
	n.Steps = slices.Concat(n.add(30), slices.Repeat(n.add(slices.Repeat([]int64{10}, 40)...), 16))
	if s := mustPlan(t, n.Trace, offload.Options{Budget: 375}).Summary; s.LoadedBytes > 30+60+15*40-60 {
		t.Errorf("loads %d bytes", s.LoadedBytes)
	}
}

// When loading and computing take as long, only evenly spread loads can hide behind the steps.
func TestLoadsOverlapWithCompute(t *testing.T) {
	trace := decoding()
	_, all := needs(trace, 1)
	opts := offload.Options{Budget: all * 3 / 4, Bandwidth: all / 4, Compute: time.Second}
	onDemand := mustPlan(t, trace, opts).Summary
	if sum := onDemand.LoadSeconds + onDemand.ComputeSeconds; onDemand.Seconds < 0.999*sum || sum < 2 {
		t.Errorf("on demand nothing overlaps, but %+v", onDemand)
	}
	opts.Prefetch = offload.AutoPrefetch
	if s := mustPlan(t, trace, opts).Summary; s.Seconds > 1.45 {
		t.Errorf("little overlap: %+v", s)
	}
}

func TestLoadsHaveTheirLead(t *testing.T) {
	trace := newNetwork()
	trace.Steps = trace.add(slices.Repeat([]int64{10}, 48)...)
	for _, prefetch := range []int{1, 3} {
		for i, step := range mustPlan(t, trace.Trace, offload.Options{Budget: 260, Prefetch: prefetch}).Steps {
			for _, load := range step.Load {
				if lead := (load.Due - i + len(trace.Steps)) % len(trace.Steps); lead < prefetch {
					t.Errorf("%s leads by %d steps, want %d", load.Tensor, lead, prefetch)
				}
			}
		}
	}
}

func TestSmallTensorsAreGroupedByPhase(t *testing.T) {
	plan := mustPlan(t, translation(), offload.Options{Budget: 500 << 20, Policy: offload.PolicyFIFO})
	if len(plan.Chunks) != 2 || len(plan.Chunks[0]) != 16 || len(plan.Chunks[1]) != 20 {
		t.Errorf("want the encoder's norms and the decoder's, got %q", plan.Chunks)
	}
}

func TestPoliciesOnALoop(t *testing.T) {
	n := newNetwork()
	n.Steps = n.add(10, 10, 10, 10, 10)
	s := mustPlan(t, n.Trace, offload.Options{Budget: 30}).Summary
	if s.FIFOBytes != 50 || s.StaticBytes != 30 || s.BestBytes != 30 || s.MinLoadedBytes != 30 {
		t.Errorf("FIFO should miss every time, and two tensors be pinned: %+v", s)
	}
}

func BenchmarkNewPlan(b *testing.B) {
	for _, layers := range []int{111, 1111, 11111} {
		n := newNetwork()
		n.Steps = slices.Concat(n.layers(layers)...)
		b.Run(fmt.Sprint(len(n.Steps), "steps"), func(b *testing.B) {
			for b.Loop() {
				mustPlan(b, n.Trace, offload.Options{Budget: int64(layers) * 50 << 20, Prefetch: offload.AutoPrefetch})
			}
		})
	}
}
