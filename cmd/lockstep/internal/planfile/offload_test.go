package planfile_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/offload"
)

// FuzzTrace holds that any text gives either an error that names the file, or a sound plan.
func FuzzTrace(f *testing.F) {
	f.Add(`{"tensors": {"a": 40, "b": 30, "c": 30}, "steps": [["a"], ["b"], [], ["c", "c"]]}`, int64(70), uint8(0))
	f.Add("\ufeff"+`{"tensors": {"1": 4.0, "": 0, "3": 5}, "steps": [[1, ""], [3]]}`, int64(5), uint8(2))
	f.Add(`{"tensors": {}, "steps": [[]]}`, int64(1<<63-1), uint8(1))
	f.Add(`{"tensors": {"a": 1e15}, "steps": [["b"]]}`, int64(1), uint8(9))
	f.Add(`{"tensors": {"w": 4, "g": 4}, "steps": [["w"], ["g"], ["w"], ["g"]], "writes": [[], [], ["w", "w"], []],
		"overwrites": [[], ["g"], [], []], "work": [9, 0, 1e3, 0]}`, int64(4), uint8(0))
	f.Add(`{"tensors": {"1": 4}, "steps": [[1], []], "writes": [null, [1]], "overwrites": []}`, int64(4), uint8(1))
	f.Add(`{"tensors": {"a": 4}, "steps": [["a"], []], "work": [9223372036854775807, 1]}`, int64(4), uint8(1))
	f.Fuzz(func(t *testing.T, text string, budget int64, prefetch uint8) {
		opts := offload.Options{Budget: max(budget, 1), Prefetch: int(prefetch) + offload.AutoPrefetch}
		var plan *offload.Plan
		trace, err := planfile.ReadTrace("-", strings.NewReader(text))
		if err == nil {
			if plan, err = offload.NewPlan(trace.Trace, opts); err != nil {
				err = trace.Locate(err)
			}
		}
		if err != nil {
			if !strings.HasPrefix(err.Error(), "standard input:") {
				t.Fatalf("the error has no place: %v", err)
			}
			return
		}
		if err := offload.Check(trace.Trace, opts, plan); err != nil {
			t.Fatal(err)
		}
		var file bytes.Buffer
		if err := planfile.EncodeOffload(&file, plan, opts); err != nil || !json.Valid(file.Bytes()) {
			t.Fatalf("%v in %s", err, &file)
		}
		if !strings.Contains(text, "null") && strings.Contains(file.String(), ":null") {
			t.Fatalf("a list is null in %s", &file)
		}
	})
}
