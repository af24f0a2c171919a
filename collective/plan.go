package collective

import (
	"cmp"
	"fmt"

	"github.com/lockstep/lockstep/internal/defaults"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Task is a transfer, or any other work that needs several actors at once.
type Task struct {
	ID     string   // unique, and not empty
	Actors []string // at least one, each once; by custom the first is the sender
	Cost   int64    // how long it holds them; not negative
	After  []string // the IDs of tasks that must end before it starts
}

// Options say what kind of plan to make. The zero value selects the defaults.
type Options struct {
	// Effort is from 1, which does not search, to 9, and by default 5. Each level allows about three
	// times the work of the one below. Planning ends early at or very near the lower bound.
	Effort int

	// Waves asks for waves with a barrier after each, for frameworks that need them.
	Waves bool
}

// Validate reports options that no tasks could be planned with. Its errors name an option as
// the command line does.
func (o Options) Validate() error {
	if effort := cmp.Or(o.Effort, defaults.Effort); effort < defaults.MinEffort || effort > defaults.MaxEffort {
		return hint.Errorf("{Effort} must be from %d to %d, not %d", defaults.MinEffort, defaults.MaxEffort, effort)
	}
	return nil
}

// A Plan says when each task runs. It names tasks by their indices in the list that was planned.
type Plan struct {
	// Order holds each task once, by ascending start, and after all that it must follow.
	Order []int

	// Starts holds for each task the time at which it starts if all take their cost.
	Starts []int64

	// Waves cuts Order into waves. It is nil unless [Options.Waves] asked for them, and then
	// Starts and the makespan count the barriers.
	Waves [][]int

	Summary Summary
}

// A Summary says how good a plan is. Times are modelled from the costs, and are in their unit.
type Summary struct {
	Tasks      int   `json:"tasks"`
	Actors     int   `json:"actors"`
	Waves      int   `json:"waves"` // 0 for a plan without barriers
	Makespan   int64 `json:"makespan"`
	LowerBound int64 `json:"lower_bound"` // no plan ends sooner

	// Baseline is the makespan of greedy waves, each of which takes every task that still
	// fits, in the order given. No plan is longer.
	Baseline int64 `json:"baseline"`

	Bottleneck     string `json:"bottleneck"` // the first actor with the largest load
	BottleneckLoad int64  `json:"bottleneck_load"`
}

// A TaskError reports a task that cannot be planned, or that failed when it ran.
type TaskError struct {
	Index int // in the list of tasks
	ID    string
	Err   error
}

func (e *TaskError) Error() string {
	if e.ID == "" {
		return fmt.Sprintf("task at index %d: %v", e.Index, e.Err)
	}
	return fmt.Sprintf("task %q: %v", e.ID, e.Err)
}

func (e *TaskError) Unwrap() error { return e.Err }
