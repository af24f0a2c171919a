package offload

import (
	"errors"
	"fmt"
)

// copies says what is wrong with a tensor's copy in the arena, and with its copy in storage.
// A copy without an error holds the result of the latest write.
type copies struct{ arena, storage error }

var (
	errNotStored = errors.New("a write to it was lost, because it was evicted without a store")
	errNotLoaded = errors.New("its load was blank")
)

// contents verifies that each read finds the result of the latest write. The result of a write is
// needed for at most one iteration, so two iterations follow every write to its last read.
func (c *checker) contents() error {
	tensors := map[string]copies{}
	for range 2 {
		for i, step := range c.plan.Steps {
			if err := followTransfers(step, tensors); err != nil {
				return fmt.Errorf("step %d: %w", i, err)
			}
			for _, name := range entry(c.trace.Overwrites, i) {
				tensors[name] = copies{storage: errNotStored}
			}
			for _, name := range c.trace.Steps[i] {
				if err := tensors[name].arena; err != nil {
					return fmt.Errorf("step %d: %q is read, but %w", i, name, err)
				}
			}
			for _, name := range entry(c.trace.Writes, i) {
				tensors[name] = copies{storage: errNotStored}
			}
		}
	}
	return nil
}

// followTransfers applies the stores and loads of a step to the copies of their tensors.
func followTransfers(step Step, tensors map[string]copies) error {
	evicted, loaded := map[string]bool{}, map[string]bool{}
	for _, name := range step.Evict {
		evicted[name] = true
	}
	for _, name := range step.Store {
		if !evicted[name] {
			return fmt.Errorf("%q is stored without an eviction", name)
		}
		if err := tensors[name].arena; err != nil {
			return fmt.Errorf("%q is stored, but %w", name, err)
		}
		delete(evicted, name)
		delete(tensors, name)
	}
	for _, load := range step.Load {
		loaded[load.Tensor] = true
		if t, ok := tensors[load.Tensor]; ok {
			tensors[load.Tensor] = copies{t.storage, t.storage}
		}
	}
	for _, name := range step.Blank {
		if !loaded[name] {
			return fmt.Errorf("%q is blank without a load", name)
		}
		delete(loaded, name)
		tensors[name] = copies{errNotLoaded, tensors[name].storage}
	}
	return nil
}
