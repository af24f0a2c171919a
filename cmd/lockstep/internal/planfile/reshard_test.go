package planfile

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/reshard"
)

// repeatedLayouts has three like tensors, spelled in two ways, and one of another shape that has
// the same text for its shards.
const repeatedLayouts = `{"tensors": [
{"name": "a", "dtype": "bf16", "shape": [5, 4], "from": [{"ranks": [0]}], "to": [{"ranks": [0, 1, 2]}]},
{"name": "b", "dtype": "bf16", "shape": [3], "from": [{"ranks": [0]}], "to": [{"ranks": [0, 1, 2]}]},
{"name": "c", "like": "a"},
{"name": "d", "dtype": "bf16", "shape": [5, 4], "from": [{"ranks": ["0"], "start": [0, 0], "size": [5, 4.0]}], "to": [{"ranks": [0, 1, 2]}]}]}`

func TestAPlanFileListsEachTensorOfAStack(t *testing.T) {
	tensors, err := ReadLayouts("-", strings.NewReader(repeatedLayouts))
	if err != nil {
		t.Fatal(err)
	}
	opts := reshard.Options{BucketSize: 100}
	stacked, err := reshard.NewStackedPlan(tensors, opts)
	if err != nil || len(stacked.Stacks) != 2 || stacked.Summary.Bytes != 126 {
		t.Fatalf("got %+v, %v", stacked, err)
	}
	var file bytes.Buffer
	if err := EncodeReshard(&file, stacked, tensors); err != nil {
		t.Fatal(err)
	}
	var plan reshard.Plan
	if err := json.Unmarshal(file.Bytes(), &plan); err != nil {
		t.Fatal(err)
	}
	if err := reshard.Check(tensors, opts, &plan); err != nil {
		t.Error(err)
	}
}

func TestBadLayoutsArePlaced(t *testing.T) {
	for want, change := range map[string][2]string{
		`:4:23: no earlier tensor is named "d"`:             {`"like": "a"`, `"like": "d"`},
		`:4:1: a tensor with "like" needs "name", and take`: {`"like": "a"`, `"like": "a", "shape": []`},
		`:5:69: tensors[3].from[0].ranks[0]: expected a`:    {`["0"]`, `[true]`},
		`:3:54: tensors[1].from: expected a list`:           {`[3], "from": [{"ranks": [0]}]`, `[3], "from": 7`},
		`:3:1: a tensor needs "name"`:                       {`[3], "from": [{"ranks": [0]}]`, `[3], "from": null`},
	} {
		_, err := ReadLayouts("-", strings.NewReader(strings.Replace(repeatedLayouts, change[0], change[1], 1)))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// FuzzLayouts checks that any layouts are either refused or planned correctly.
func FuzzLayouts(f *testing.F) {
	f.Add(layoutsExample)
	f.Add(repeatedLayouts)
	f.Add(`{"tensors": [{"name": 1, "dtype": "F32", "shape": [], "from": [{"ranks": [0, 1]}], "to": [{"ranks": [1, 2]}]}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		tensors, err := ReadLayouts("-", strings.NewReader(text))
		if err != nil {
			return
		}
		opts := reshard.Options{BucketSize: 1 << 40, Latency: 1e9}
		if plan, err := reshard.NewStackedPlan(tensors, opts); err == nil {
			if err := reshard.CheckStacked(tensors, opts, plan); err != nil {
				t.Fatal(err)
			}
		}
	})
}
