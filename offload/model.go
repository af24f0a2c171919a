package offload

import (
	"errors"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
)

// A model is a trace in numbers.
type model struct {
	Options
	tensors []tensor // those that are read, in the order of their first reads
	work    []int64  // by step, its share of the time
	read    int64    // the bytes that all steps read
	writes  bool     // whether the trace has them
	minimum int64    // the least budget
}

type tensor struct {
	name     string
	bytes    int64
	size     int64    // with padding
	reads    []int    // steps, ascending
	accesses []access // by read; nil if no step writes the tensor
}

// An access is what a step does with a tensor.
type access uint8

const (
	readOnly access = iota
	write
	overwrite
)

func newModel(trace Trace, opts Options) (*model, error) {
	if err := trace.validate(); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(trace.Tensors)) {
		if bytes := trace.Tensors[name]; bytes < 0 || bytes > maxReadBytes {
			return nil, hint.With(&TensorError{name, -1}, "give its size in bytes, not %d", bytes)
		}
	}
	m := &model{Options: opts, work: make([]int64, len(trace.Steps)), writes: trace.hasWrites()}
	index := make(map[string]int, len(trace.Tensors))
	worst := &BudgetError{Budget: opts.Budget}
	var total int64
	for step, names := range trace.Steps {
		var need int64
		var largest tensor
		for _, name := range names {
			bytes, ok := trace.Tensors[name]
			if !ok {
				return nil, hint.With(&TensorError{name, step}, `add it to "tensors"`)
			}
			if _, seen := index[name]; !seen {
				index[name] = len(m.tensors)
				m.tensors = append(m.tensors, tensor{name: name, bytes: bytes, size: ints.CeilDiv(bytes, m.Align) * m.Align})
			}
			t := &m.tensors[index[name]]
			if len(t.reads) > 0 && t.reads[len(t.reads)-1] == step {
				continue
			}
			t.reads = append(t.reads, step)
			m.work[step] += t.bytes
			m.read += t.bytes
			need += t.size
			if t.bytes > largest.bytes {
				largest = *t
			}
			if total += t.size; total > maxReadBytes {
				return nil, hint.With(errors.New("the steps read more than 1 PiB in all"), "give sizes in bytes, and one iteration only")
			}
		}
		if need > worst.Minimum {
			worst.Minimum, worst.Step, worst.Tensor = need, step, largest.name
		}
	}
	if m.minimum = worst.Minimum; m.minimum > m.Budget {
		return nil, hint.With(worst, "raise {Budget} to at least %d", m.minimum)
	}
	m.Budget = min(m.Budget, maxReadBytes)
	copy(m.work, trace.Work)
	m.mark(trace.Writes, write, index)
	m.mark(trace.Overwrites, overwrite, index)
	return m, nil
}

// mark records an access for the tensors that a list names at each step.
func (m *model) mark(list [][]string, a access, index map[string]int) {
	for step, names := range list {
		for _, name := range names {
			t := &m.tensors[index[name]]
			if t.accesses == nil {
				t.accesses = make([]access, len(t.reads))
			}
			read, _ := slices.BinarySearch(t.reads, step)
			t.accesses[read] = a
		}
	}
}

func (m *model) steps() int { return len(m.work) }
