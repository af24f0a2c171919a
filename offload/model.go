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
	work    []int64  // by step, the bytes that it reads
	minimum int64    // the least budget
}

type tensor struct {
	name  string
	bytes int64
	size  int64 // with padding
	reads []int // steps, ascending
}

func newModel(trace Trace, opts Options) (*model, error) {
	if len(trace.Steps) == 0 {
		return nil, hint.With(errors.New("the trace has no steps"), "list the tensors that each step of one iteration reads")
	}
	for _, name := range slices.Sorted(maps.Keys(trace.Tensors)) {
		if bytes := trace.Tensors[name]; bytes < 0 || bytes > maxReadBytes {
			return nil, hint.With(&TensorError{name, -1}, "give its size in bytes, not %d", bytes)
		}
	}
	m := &model{Options: opts, work: make([]int64, len(trace.Steps))}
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
	return m, nil
}

func (m *model) steps() int { return len(m.work) }

func (m *model) sortedSizes(of func(tensor) int64) []int64 {
	sizes := make([]int64, len(m.tensors))
	for i, t := range m.tensors {
		sizes[i] = of(t)
	}
	slices.Sort(sizes)
	return sizes
}
