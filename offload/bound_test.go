package offload_test

import (
	"fmt"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/offload"
)

// setsOf turns each step's entry in a list into a set of bits, for tensors named t0 to t9.
func setsOf(list [][]string, steps int) []int {
	sets := make([]int, steps)
	for step, names := range list {
		for _, name := range names {
			sets[step] |= 1 << (name[1] - '0')
		}
	}
	return sets
}

// fewestBytes returns the least that a cycle can load and store, with no arena to fragment. At every
// step it tries every state, which is a set of resident tensors and the subset that has changed.
func fewestBytes(trace offload.Trace, budget int64) int64 {
	weights := make([]int64, 1<<len(trace.Tensors))
	for set := 1; set < len(weights); set++ {
		weights[set] = weights[set&(set-1)] + trace.Tensors[fmt.Sprint("t", bits.TrailingZeros(uint(set)))]
	}
	steps := len(trace.Steps)
	reads, writes, overwrites := setsOf(trace.Steps, steps), setsOf(trace.Writes, steps), setsOf(trace.Overwrites, steps)
	dead := make([]int, steps) // by step, the tensors whose next use overwrites them
	for i := 2*steps - 1; i >= 0; i-- {
		dead[i%steps] = dead[(i+1)%steps]&^reads[i%steps] | overwrites[i%steps]
	}

	type state struct{ resident, changed int }
	iterate := func(start state) map[state]int64 {
		costs := map[state]int64{start: 0}
		for i := range steps {
			next := map[state]int64{}
			for from, before := range costs {
				for resident, weight := range weights {
					if resident&reads[i] != reads[i] || weight > budget {
						continue
					}
					loaded, stored := resident&^from.resident&^dead[i], from.changed&^resident&^dead[i]
					to, cost := state{resident, from.changed&resident | writes[i] | overwrites[i]}, before+weights[loaded]+weights[stored]
					if least, ok := next[to]; !ok || cost < least {
						next[to] = cost
					}
				}
			}
			costs = next
		}
		return costs
	}

	// Every step that changes a tensor recurs, so one iteration reaches all states that a cycle can have.
	fewest, starts := int64(math.MaxInt64), map[state]bool{}
	for resident := range weights {
		for end := range iterate(state{resident, 0}) {
			starts[end] = true
		}
	}
	for start := range starts {
		if cost, ok := iterate(start)[start]; ok {
			fewest = min(fewest, cost)
		}
	}
	return fewest
}

func compareWithOptimum(t rapid.TB, trace offload.Trace, budget int64) {
	t.Helper()
	s, best := mustPlan(t, trace, offload.Options{Budget: budget}).Summary, fewestBytes(trace, budget)
	if s.MinMovedBytes > best || best > s.MovedBytes() {
		t.Fatalf("the optimum of %v in %d bytes is %d: %+v", trace, budget, best, s)
	}
}

func TestOptimumLiesBetweenBoundAndPlan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		trace := drawTrace(t, rapid.Int64Range(3, 12), 5, 12)
		steps, all := needs(trace, 1)
		compareWithOptimum(t, trace, rapid.Int64Range(max(slices.Max(steps), 1), all+1).Draw(t, "budget"))
	})
}

// With equal sizes the bound is often the optimum, so even a bound that is slightly too high shows.
func TestBoundHoldsForWritesOfEqualTensors(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		trace := offload.Trace{Tensors: map[string]int64{"t0": 1000, "t1": 1000, "t2": 1000, "t3": 1000}}
		for range 6 + rng.IntN(8) {
			names := []string{fmt.Sprint("t", rng.IntN(4))}
			trace.Steps = append(trace.Steps, names)
			trace.Writes = append(trace.Writes, names[:rng.IntN(2)])
			trace.Overwrites = append(trace.Overwrites, names[:rng.IntN(5)/4])
		}
		compareWithOptimum(t, trace, 1000*(1+rng.Int64N(3)))
	}
}
