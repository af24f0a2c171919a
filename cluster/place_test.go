package cluster

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
)

// idle returns nodes a, b, c... with all their resources free.
func idle(totals ...Resources) (nodes []Node) {
	for i, total := range totals {
		nodes = append(nodes, Node{Name: string(rune('a' + i)), Total: total, Free: total})
	}
	return nodes
}

func workers(count int, each Resources) []Role { return []Role{{"w", count, each}} }

func TestPlace(t *testing.T) {
	small, large := Resources{CPUs: 4, GPUs: 2}, Resources{CPUs: 16, GPUs: 8}
	mixed := []Role{{"a", 1, Resources{GPUs: 1}}, {"b", 1, Resources{CPUs: 1, GPUs: 1}}, {"c", 1, Resources{CPUs: 1, GPUs: 1}}}
	halfTaken := idle(small, small)
	halfTaken[0].Free.GPUs, halfTaken[1].Free.GPUs = 1, 1

	for _, c := range []struct {
		name    string
		nodes   []Node
		request Request
		want    string // the bundles, or the error
	}{
		{"one node if any will do", idle(small, large), Request{Roles: workers(3, Resources{GPUs: 1})}, "3 GPUs"},
		{"or else the next too", idle(small, small), Request{Roles: workers(3, Resources{GPUs: 1})}, "2 GPUs | 1 GPU"},
		{"what is free comes first", halfTaken, Request{Roles: workers(2, Resources{GPUs: 1})}, "1 GPU | 1 GPU"},
		{"but together waits", halfTaken, Request{Roles: workers(2, Resources{GPUs: 1}), Placement: Together}, "2 GPUs"},
		{"spread until nodes fill", idle(small, large), Request{Roles: workers(7, Resources{GPUs: 1}), Placement: Spread}, "2 GPUs | 5 GPUs"},
		{"fewer workers than nodes", idle(small, small, small), Request{Roles: workers(2, Resources{CPUs: 1}), Placement: Spread}, "1 CPU | 1 CPU"},
		{"repeated on the nodes that can hold it", idle(large, small, large), Request{Roles: workers(3, Resources{GPUs: 1}), Placement: Together, Nodes: 2}, "3 GPUs | 3 GPUs"},
		{"repeated too often", idle(large, small, large), Request{Roles: workers(3, Resources{GPUs: 1}), Placement: Together, Nodes: 3}, "it needs 3 nodes with 3 GPUs each, and the cluster has 2"},
		{"a group gets its node first", idle(small, small), Request{Roles: mixed, Groups: []Group{{[]string{"b", "c"}, Together}}}, "2 CPUs, 2 GPUs | 1 GPU"},
		{"a group that no node holds", idle(small, small), Request{Roles: mixed, Groups: []Group{{[]string{"a", "b", "c"}, Together}}}, "it needs 3 GPUs on one node"},
		{"a group spreads alone", idle(large, large), Request{Roles: append(workers(2, Resources{CPUs: 4}), mixed...), Groups: []Group{{[]string{"w"}, Spread}}}, "6 CPUs, 3 GPUs | 4 CPUs"},
		{"tenths add up", idle(small), Request{Roles: workers(10, Resources{CPUs: 0.4, GPUs: 0.1})}, "4 CPUs, 1 GPU"},
		{"shares of several GPUs take them whole", idle(small), Request{Roles: workers(3, Resources{GPUs: 0.5})}, "2 GPUs"},
		{"no worker straddles GPUs", idle(small), Request{Roles: workers(3, Resources{GPUs: 0.6})}, "the workers do not divide"},
		{"too much for any node", idle(small, large), Request{Roles: workers(1, Resources{CPUs: 17})}, "each w needs 17 CPUs, and no node has more than 16 CPUs"},
		{"too much for all", idle(small, large), Request{Roles: workers(11, Resources{GPUs: 1})}, "it needs 11 GPUs, and the 2 nodes have 10 GPUs"},
		{"too much for the named node", idle(small, large), Request{Roles: workers(3, Resources{GPUs: 1}), Placement: Together, Node: "a"}, "it needs 3 GPUs on one node, and a has 2 GPUs"},
		{"an unknown resource", idle(small), Request{Roles: workers(1, Resources{Custom: map[string]float64{"tpu": 1}})}, "each w needs 1 tpu, and a has 0 tpu"},
		{"an absurd amount", idle(small), Request{Roles: workers(1, Resources{GPUs: 1e18})}, "a has 2 GPUs"},
		{"an unknown node", idle(small), Request{Roles: workers(1, small), Placement: Together, Node: "z"}, `no live node named "z"`},
		{"a driver outside", idle(small), Request{Roles: workers(1, small), Placement: Together, Node: ThisNode}, "not one of the nodes"},
	} {
		shares, _, err := place(c.request, c.nodes)
		var bundles []string
		for _, s := range shares {
			bundles = append(bundles, s.bundle().String())
		}
		if got := strings.Join(bundles, " | "); got != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
			t.Errorf("%s: got %q, %v; want %q", c.name, got, err, c.want)
		}
	}
}

func TestPlaceSeatsEveryWorkerWithinItsNode(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	placed := 0
	for range 2000 {
		node := Resources{float64(1 + rng.IntN(16)), float64(rng.IntN(5)), map[string]float64{"ssd": 3}}
		build := func(rng *rand.Rand) (r Request) {
			r.Placement = Placement(rng.IntN(3))
			for i := range 1 + rng.IntN(3) {
				gpus := []float64{0, 0.25, 0.4, 1, 2}[rng.IntN(5)]
				r.Roles = append(r.Roles, Role{fmt.Sprint(i), 1 + rng.IntN(4), Resources{rng.Float64(), gpus, map[string]float64{"ssd": float64(rng.IntN(2))}}})
			}
			return r
		}
		seed := rng.Uint64()
		request := build(rand.New(rand.NewPCG(seed, 0)))
		shares, _, err := place(request, idle(node, node, node))
		if !reflect.DeepEqual(request, build(rand.New(rand.NewPCG(seed, 0)))) || node.Custom["ssd"] != 3 {
			t.Fatalf("placing changed its arguments: %+v", request)
		}
		if errors.Is(err, ErrNeverFits) {
			continue
		}
		placed++
		counts := make([]int, len(request.Roles))
		for _, s := range shares {
			var cpus, ssd float64
			gpus := make([]float64, int(node.GPUs))
			for _, seat := range s.seats {
				need := request.Roles[seat.role].Resources
				counts[seat.role]++
				cpus, ssd = cpus+need.CPUs, ssd+need.Custom["ssd"]
				for _, i := range seat.gpus {
					if gpus[i] += min(need.GPUs, 1); gpus[i] > 1.0001 {
						t.Fatalf("%+v overfills a GPU", request)
					}
				}
				if len(seat.gpus) != int(math.Ceil(need.GPUs)) {
					t.Fatalf("a worker that needs %v has GPUs %v", need, seat.gpus)
				}
			}
			if cpus > node.CPUs+0.0001 || ssd > 3 || request.Placement == Together && len(shares) > 1 {
				t.Fatalf("%+v on %v gave %+v", request, node, shares)
			}
		}
		for i, role := range request.Roles {
			if counts[i] != role.Count {
				t.Fatalf("%+v seats %v", request, counts)
			}
		}
	}
	if placed < 500 {
		t.Errorf("only %d requests fitted", placed)
	}
}

func TestBadRequests(t *testing.T) {
	for want, request := range map[string]Request{
		"no roles":               {},
		"count is 0":             {Roles: workers(0, Resources{})},
		"at most 65536":          {Roles: workers(math.MaxInt, Resources{})},
		"-1 is not an amount":    {Roles: workers(1, Resources{CPUs: -1})},
		"NaN is not an amount":   {Roles: workers(1, Resources{GPUs: math.NaN()})},
		"1.5 GPUs are neither":   {Roles: workers(1, Resources{GPUs: 1.5})},
		`"GPU" cannot name`:      {Roles: workers(1, Resources{Custom: map[string]float64{"GPU": 1}})},
		"two roles":              {Roles: append(workers(1, Resources{}), workers(1, Resources{})...)},
		"which is no role":       {Roles: workers(1, Resources{}), Groups: []Group{{Roles: []string{"x"}}}},
		"repeated only":          {Roles: workers(1, Resources{}), Nodes: 2},
		"only for the placement": {Roles: workers(1, Resources{}), Node: "a"},
	} {
		if _, err := Start(t.Context(), nil, request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestColocatedAndGPUsByNode(t *testing.T) {
	a, b := Node{Name: "a", Here: true}, Node{Name: "b", Address: "b.example"}
	all := []*Worker{{Node: a}, {Node: b, GPUs: []string{"10", "2"}}, {Node: b, GPUs: []string{"2"}}}
	for node, want := range map[string]int{"": 2, "b.example": 2, ThisNode: 1, "z": 0} {
		if on, others := Colocated(all, node); len(on) != want || len(others) != 3-want {
			t.Errorf("%q: got %v and %v", node, on, others)
		}
	}
	if got := GPUsByNode(all); !reflect.DeepEqual(got, map[string][]string{"a": nil, "b": {"2", "10"}}) {
		t.Errorf("got %v", got)
	}
}
