package cluster

import (
	"context"
	"iter"
	"slices"
	"sync"
)

// A Pool tracks calls in flight on workers. Its zero value is empty. It is safe for concurrent
// use, and any method may be called from the body of a loop over its results.
type Pool[T any] struct {
	mu        sync.Mutex
	running   map[*task]bool
	completed []Result[T]   // in the order in which they ended
	changed   chan struct{} // if anyone waits, closed at the next change
}

// A Result is the outcome of one call.
type Result[T any] struct {
	Worker *Worker
	Value  T
	Err    error
}

type task struct {
	worker *Worker
	cancel context.CancelFunc
}

// Add starts a call on behalf of a worker.
func (p *Pool[T]) Add(ctx context.Context, w *Worker, call func(context.Context) (T, error)) {
	ctx, cancel := context.WithCancel(ctx)
	t := &task{w, cancel}
	p.change(func() {
		if p.running == nil {
			p.running = map[*task]bool{}
		}
		p.running[t] = true
	})
	go func() {
		defer cancel()
		value, err := call(ctx)
		p.change(func() {
			if p.running[t] {
				delete(p.running, t)
				p.completed = append(p.completed, Result[T]{w, value, err})
			}
		})
	}()
}

// Len counts the calls whose results have been neither taken nor forgotten.
func (p *Pool[T]) Len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.running) + len(p.completed)
}

// Wait returns once a result is ready or the pool is empty, or else when ctx ends.
func (p *Pool[T]) Wait(ctx context.Context) error {
	for {
		p.mu.Lock()
		if len(p.completed) > 0 || len(p.running) == 0 {
			p.mu.Unlock()
			return nil
		}
		if p.changed == nil {
			p.changed = make(chan struct{})
		}
		changed := p.changed
		p.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Completed takes, without waiting, the results that were ready when the loop began: at most
// limit, or all if that is zero. Those that the loop does not reach stay in the pool.
func (p *Pool[T]) Completed(limit int) iter.Seq[Result[T]] {
	return func(yield func(Result[T]) bool) {
		p.mu.Lock()
		ready := len(p.completed)
		p.mu.Unlock()
		if limit > 0 {
			ready = min(ready, limit)
		}
		for range ready {
			if result, ok := p.take(); !ok || !yield(result) {
				return
			}
		}
	}
}

// All takes results as they come, until the pool is empty or ctx ends.
func (p *Pool[T]) All(ctx context.Context) iter.Seq[Result[T]] {
	return func(yield func(Result[T]) bool) {
		for p.Len() > 0 && ctx.Err() == nil && p.Wait(ctx) == nil {
			if result, ok := p.take(); ok && !yield(result) {
				return
			}
		}
	}
}

// Forget cancels the calls of some workers and drops their results, ready or not.
func (p *Pool[T]) Forget(workers ...*Worker) {
	p.change(func() {
		for t := range p.running {
			if slices.Contains(workers, t.worker) {
				t.cancel()
				delete(p.running, t)
			}
		}
		p.completed = slices.DeleteFunc(p.completed, func(r Result[T]) bool { return slices.Contains(workers, r.Worker) })
	})
}

func (p *Pool[T]) take() (result Result[T], ok bool) {
	p.change(func() {
		if ok = len(p.completed) > 0; ok {
			result, p.completed[0] = p.completed[0], Result[T]{}
			p.completed = p.completed[1:]
		}
	})
	return result, ok
}

// change runs f under the lock, and wakes those who wait.
func (p *Pool[T]) change(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}
