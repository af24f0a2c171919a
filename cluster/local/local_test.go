package local

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/internal/conformance"
)

func TestMain(m *testing.M) {
	cluster.Init()
	os.Exit(m.Run())
}

func TestConformance(t *testing.T) {
	engine := new(Engine)
	engine.setup.Do(func() { engine.ledger = newLedger(2, []string{"10", "2"}, map[string]float64{"ssd": 1}) })
	conformance.Run(t, conformance.Setup{Engine: engine, Nodes: 1, Fractions: true})
}

func TestVisibleDevices(t *testing.T) {
	for list, want := range map[string][]string{
		"":                   nil,
		"-1":                 nil,
		"NoDevFiles":         nil,
		"3, 1":               {"3", "1"},
		"0,2,-1,1":           {"0", "2"},
		"0,00":               nil,
		"GPU-8932f937,MIG-1": {"GPU-8932f937", "MIG-1"},
	} {
		t.Setenv("CUDA_VISIBLE_DEVICES", list)
		nodes, err := new(Engine).Nodes(t.Context())
		if got := findGPUs(); err != nil || !slices.Equal(got, want) || int(nodes[0].Total.GPUs) != len(want) {
			t.Errorf("%q: got %q and %+v, %v", list, got, nodes, err)
		}
	}
}

func FuzzParseVisible(f *testing.F) {
	f.Add("0, 01,GPU-a,-1,2")
	f.Fuzz(func(t *testing.T, list string) {
		ids := parseVisible(list)
		if again := parseVisible(strings.Join(ids, ",")); !slices.Equal(again, ids) {
			t.Errorf("%q gives %q, and that gives %q", list, ids, again)
		}
	})
}
