package planfile

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/offload"
)

var traceFormat = jsonfile.Format{Example: `{"tensors": {"a": 40, "b": 30}, "steps": [["a"], ["b"]]}`}

// A TraceFile is a trace that knows where it came from.
type TraceFile struct {
	offload.Trace
	file *jsonfile.File
}

// ReadTrace reads the trace at path, or from stdin if the path is "-".
func ReadTrace(path string, stdin io.Reader) (*TraceFile, error) {
	if filepath.Ext(path) == ".safetensors" {
		return nil, hint.With(fmt.Errorf("%s: this is a checkpoint, not a trace of the order in which it is read", path),
			"to run a model from it, call lockstep.offload in Python; a trace looks like %s", traceFormat.Example)
	}
	var read struct {
		Tensors    map[string]int64  `json:"tensors"`
		Steps      [][]jsonfile.Name `json:"steps"`
		Writes     [][]jsonfile.Name `json:"writes"`
		Overwrites [][]jsonfile.Name `json:"overwrites"`
		Work       []int64           `json:"work"`
	}
	file, err := traceFormat.Read(path, stdin, &read)
	if err != nil {
		return nil, err
	}
	if read.Tensors == nil || read.Steps == nil {
		return nil, hint.With(fmt.Errorf(`%s: a trace needs "tensors" and "steps"`, file.Name), "write it like %s", traceFormat.Example)
	}
	trace := offload.Trace{
		Tensors: read.Tensors, Steps: namesByStep(read.Steps),
		Writes: namesByStep(read.Writes), Overwrites: namesByStep(read.Overwrites), Work: read.Work,
	}
	return &TraceFile{trace, file}, nil
}

// namesByStep converts a list of the file. The result is nil if the file lacks the list.
func namesByStep(list [][]jsonfile.Name) [][]string {
	if list == nil {
		return nil
	}
	steps := make([][]string, len(list))
	for i, names := range list {
		for _, name := range names {
			steps[i] = append(steps[i], string(name))
		}
	}
	return steps
}

// Locate puts the place in the file before an error of [offload.NewPlan].
func (t *TraceFile) Locate(err error) error {
	if e, ok := errors.AsType[*offload.BudgetError](err); ok {
		return t.file.At(err, "steps", e.Step)
	}
	if e, ok := errors.AsType[*offload.ListError](err); ok {
		if e.Step < 0 {
			return t.file.At(err, e.List)
		}
		return t.file.At(err, e.List, e.Step)
	}
	switch e, ok := errors.AsType[*offload.TensorError](err); {
	case !ok:
		return hint.Errorf("%s%w", hint.Place(t.file.Name), err)
	case e.Step < 0:
		return t.file.At(err, "tensors", e.Tensor)
	default:
		return t.file.At(err, "steps", e.Step, slices.Index(t.Steps[e.Step], e.Tensor))
	}
}
