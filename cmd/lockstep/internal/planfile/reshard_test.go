package planfile

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/reshard"
)

// FuzzLayouts checks that any layouts are either refused or planned correctly.
func FuzzLayouts(f *testing.F) {
	f.Add(layoutsExample)
	f.Add(`{"tensors": [{"name": 1, "dtype": "F32", "shape": [], "from": [{"ranks": [0, 1]}], "to": [{"ranks": [1, 2]}]}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		tensors, err := ReadLayouts("-", strings.NewReader(text))
		if err != nil {
			return
		}
		opts := reshard.Options{BucketSize: 1 << 40, Latency: 1e9}
		if plan, err := reshard.NewPlan(tensors, opts); err == nil {
			if err := reshard.Check(tensors, opts, plan); err != nil {
				t.Fatal(err)
			}
		}
	})
}
