package planfile_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
)

// FuzzTasks expects any text to give either a plan that passes its check, or a placed error.
func FuzzTasks(f *testing.F) {
	f.Add(`{"tasks": [{"id": "a", "actors": ["s0", 1], "cost": 34.0}, {"id": -2, "actors": [1], "after": ["a"], "x": 0}]}`, false)
	f.Add(`{"tasks": [{"id": "a", "actors": [0], "after": ["a"]}, null]}`, true)
	f.Add(`{"tasks": [{"id": 1, "actors": [0], "cost": 0.35}, {"id": 2, "actors": [0], "cost": 1e-999}, {"id": 3, "actors": [0], "cost": 1e17}]}`, false)
	f.Fuzz(func(t *testing.T, text string, waves bool) {
		opts := collective.Options{Effort: 2, Waves: waves}
		var plan *collective.Plan
		tasks, err := planfile.ReadTasks("-", strings.NewReader(text))
		if err == nil {
			plan, err = collective.NewPlan(tasks.List, opts)
			err = tasks.Locate(err)
		}
		if err != nil {
			if !strings.HasPrefix(err.Error(), "standard input:") || hint.Of(err) == "" {
				t.Fatalf("no place or no hint: %v", err)
			}
			return
		}
		if err := collective.Check(tasks.List, opts, plan); err != nil {
			t.Fatal(err)
		}
		var encoded bytes.Buffer
		if err := planfile.EncodeSchedule(&encoded, tasks, plan); err != nil || !json.Valid(encoded.Bytes()) {
			t.Fatalf("encoded %s with error %v", &encoded, err)
		}
	})
}
