package offload

import (
	"encoding/json"
	"fmt"
)

// A Plan is a cycle: an iteration ends with the tensors of Resident in the same places.
type Plan struct {
	Resident []Place    // when an iteration starts, by offset
	Steps    []Step     // one for each step of the trace
	Chunks   [][]string // groups of small tensors that lie side by side and move together
	Summary  Summary
}

// A Place is where a tensor lies in the arena.
type Place struct {
	Tensor string
	Offset int64
}

// A Step is what happens before a step of the trace runs: first evictions with their
// stores, then loads.
type Step struct {
	Evict []string
	Load  []Load // in the order in which to read them

	Store []string // those of Evict that must be written back before their places are reused
	Blank []string // those of Load that only take their places, since they are overwritten next
}

// A Load brings a tensor to its place. It may run in the background until it is due.
type Load struct {
	Place
	Due int // the step that first reads it; one before the load's own is in the next iteration
}

// A Summary says how good a plan is. Bytes loaded and stored are those of one iteration, without padding.
type Summary struct {
	Tensors     int   `json:"tensors"`      // those that some step reads
	TensorBytes int64 `json:"tensor_bytes"` // their size
	PinnedBytes int64 `json:"pinned_bytes"` // the size of those that are never evicted
	ArenaBytes  int64 `json:"arena_bytes"`  // the end of the highest place
	MinBudget   int64 `json:"min_budget"`   // the least with which the trace can run
	Prefetch    int   `json:"prefetch"`     // as asked for, or as chosen

	Loads          int   `json:"loads"` // without the blank ones
	LoadedBytes    int64 `json:"loaded_bytes"`
	MinLoadedBytes int64 `json:"min_loaded_bytes"` // no plan within the budget loads less

	// What each policy loads and stores with the same arena and prefetch. Static pinning keeps
	// a fixed set of tensors and loads the others whenever they are read.
	BestBytes   int64 `json:"best_bytes"`
	BeladyBytes int64 `json:"belady_bytes"`
	FIFOBytes   int64 `json:"fifo_bytes"`
	StaticBytes int64 `json:"static_bytes"`

	// The modelled time of an iteration, and of its loads and its steps alone.
	Seconds        float64 `json:"seconds"`
	LoadSeconds    float64 `json:"load_seconds"`
	ComputeSeconds float64 `json:"compute_seconds"`

	// Writes says whether the trace has Writes or Overwrites. If not, JSON omits the rest.
	Writes        bool    `json:"-"`
	Stores        int     `json:"-"`
	StoredBytes   int64   `json:"-"`
	MinMovedBytes int64   `json:"-"` // no plan within the budget loads and stores less
	StoreSeconds  float64 `json:"-"`
}

// MovedBytes returns the bytes that an iteration loads and stores.
func (s Summary) MovedBytes() int64 { return s.LoadedBytes + s.StoredBytes }

// MarshalJSON includes the figures about stores if the trace has writes, even where they are zero.
func (s Summary) MarshalJSON() ([]byte, error) {
	type fields Summary
	if !s.Writes {
		return json.Marshal(fields(s))
	}
	return json.Marshal(struct {
		fields
		Stores        int     `json:"stores"`
		StoredBytes   int64   `json:"stored_bytes"`
		MovedBytes    int64   `json:"moved_bytes"`
		MinMovedBytes int64   `json:"min_moved_bytes"`
		StoreSeconds  float64 `json:"store_seconds"`
	}{fields(s), s.Stores, s.StoredBytes, s.MovedBytes(), s.MinMovedBytes, s.StoreSeconds})
}

// A BudgetError reports a budget that cannot hold what one step reads.
type BudgetError struct {
	Budget  int64
	Minimum int64  // the least budget that would do
	Step    int    // the first step that needs it, counted from 0
	Tensor  string // the largest that the step reads
}

func (e *BudgetError) Error() string {
	return fmt.Sprintf("a budget of %d bytes is too small: step %d, which reads %q, needs %d",
		e.Budget, e.Step, e.Tensor, e.Minimum)
}

// A TensorError reports a tensor whose size is missing or impossible.
type TensorError struct {
	Tensor string
	Step   int // the first that reads it, if its size is missing; otherwise -1
}

func (e *TensorError) Error() string {
	if e.Step < 0 {
		return fmt.Sprintf("the size of %q is not from 0 bytes to 1 PiB", e.Tensor)
	}
	return fmt.Sprintf("step %d reads %q, which has no size", e.Step, e.Tensor)
}
