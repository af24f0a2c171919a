package offload

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// A Trace is one iteration of a loop. Each optional list is nil, or has an entry for every step.
type Trace struct {
	Tensors map[string]int64 // the size of each, in bytes
	Steps   [][]string       // the tensors that each step needs in the arena

	Writes     [][]string // optional: those of a step's tensors that the step changes
	Overwrites [][]string // optional: those that the step changes without needing their earlier contents
	Work       []int64    // optional: each step's duration, in any unit; by default the bytes of its tensors
}

// A ListError reports a mistake in one of a trace's optional lists.
type ListError struct {
	List    string // "writes", "overwrites" or "work"
	Step    int    // -1 if the mistake is the list's length
	Problem string
}

func (e *ListError) Error() string {
	if e.Step < 0 {
		return fmt.Sprintf("%q %s", e.List, e.Problem)
	}
	return fmt.Sprintf("%q of step %d %s", e.List, e.Step, e.Problem)
}

// hasWrites reports whether the trace says what its steps change, even if that is nothing.
func (t Trace) hasWrites() bool { return t.Writes != nil || t.Overwrites != nil }

// validate checks that there are steps, and that the optional lists agree with them.
func (t Trace) validate() error {
	if len(t.Steps) == 0 {
		return hint.With(errors.New("the trace has no steps"), "list the tensors that each step of one iteration reads")
	}
	if err := t.validateNames("writes", t.Writes); err != nil {
		return err
	}
	if err := t.validateNames("overwrites", t.Overwrites); err != nil {
		return err
	}
	return t.validateWork()
}

func (t Trace) validateNames(list string, names [][]string) error {
	if names != nil && len(names) != len(t.Steps) {
		return hint.With(t.lengthError(list, len(names)), "give a list for every step, and [] for a step that changes nothing")
	}
	for step, changed := range names {
		needed := slices.Sorted(slices.Values(t.Steps[step]))
		for _, name := range changed {
			if _, ok := slices.BinarySearch(needed, name); !ok {
				return hint.With(&ListError{list, step, fmt.Sprintf("has %q, which is not among that step's tensors", name)},
					`list the tensor in "steps" too`)
			}
		}
	}
	return nil
}

func (t Trace) validateWork() error {
	if t.Work != nil && len(t.Work) != len(t.Steps) {
		return hint.With(t.lengthError("work", len(t.Work)), "give a number for every step")
	}
	var total int64
	for step, work := range t.Work {
		switch {
		case work < 0:
			return hint.With(&ListError{"work", step, "is negative"}, "give 0 for a step that takes no time")
		case work > math.MaxInt64-total:
			return hint.With(&ListError{"work", step, "takes the total beyond 63 bits"}, "use a larger unit, since only the ratios matter")
		}
		total += work
	}
	return nil
}

func (t Trace) lengthError(list string, length int) error {
	return &ListError{list, -1, fmt.Sprintf(`has length %d, but "steps" has length %d`, length, len(t.Steps))}
}

// entry returns a step's entry in an optional list.
func entry(list [][]string, step int) []string {
	if list == nil {
		return nil
	}
	return list[step]
}
