package offload

import (
	"errors"
	"fmt"
	"slices"
)

// Check verifies that a plan runs the trace within the budget, for ever: each step finds its
// tensors, no two overlap, each load is due no later than its first read, no write is lost, and
// an iteration ends as it began. It also verifies the summary's counts of loads, stores and bytes.
// It does not judge quality.
func Check(trace Trace, opts Options, plan *Plan) error {
	if err := opts.Validate(); err != nil {
		return err
	}
	if err := trace.validate(); err != nil {
		return err
	}
	c := checker{Options: opts.withDefaults(), trace: trace, plan: plan}
	for _, check := range []func() error{c.places, c.run, c.contents, c.chunks, c.summary} {
		if err := check(); err != nil {
			return fmt.Errorf("invalid plan: %w", err)
		}
	}
	return nil
}

type checker struct {
	Options
	trace Trace
	plan  *Plan

	edges        []int64 // every offset at which a place starts or ends, ascending
	starts, ends tally   // of the places that are held, by edge
	held         map[string]holding
}

type holding struct {
	offset int64
	ready  int // the step from which it may be read, counting on through iterations
}

func (c *checker) end(p Place) int64 {
	return p.Offset + (c.trace.Tensors[p.Tensor]+c.Align-1)/c.Align*c.Align
}

func (c *checker) allPlaces() []Place {
	places := slices.Clone(c.plan.Resident)
	for _, step := range c.plan.Steps {
		for _, load := range step.Load {
			places = append(places, load.Place)
		}
	}
	return places
}

func (c *checker) places() error {
	for _, p := range c.allPlaces() {
		if _, ok := c.trace.Tensors[p.Tensor]; !ok {
			return fmt.Errorf("%q is not in the trace", p.Tensor)
		}
		if p.Offset < 0 || c.end(p) < p.Offset || c.end(p) > c.Budget {
			return fmt.Errorf("%q at %d is outside the budget", p.Tensor, p.Offset)
		}
		if p.Offset%c.Align != 0 {
			return fmt.Errorf("%q at %d is not aligned", p.Tensor, p.Offset)
		}
		c.edges = append(c.edges, p.Offset, c.end(p))
	}
	slices.Sort(c.edges)
	c.edges = slices.Compact(c.edges)
	return nil
}

// run goes through two iterations, to see the loads of one fall due in the next.
func (c *checker) run() error {
	steps := len(c.trace.Steps)
	if len(c.plan.Steps) != steps {
		return fmt.Errorf("it has %d steps and the trace %d", len(c.plan.Steps), steps)
	}
	c.held, c.starts, c.ends = map[string]holding{}, make(tally, len(c.edges)+1), make(tally, len(c.edges)+1)
	for _, p := range c.plan.Resident {
		if err := c.hold(p, 0); err != nil {
			return fmt.Errorf("at the start: %w", err)
		}
	}
	for iteration := range 2 {
		for i := range steps {
			if err := c.step(i, iteration*steps+i); err != nil {
				return fmt.Errorf("step %d: %w", i, err)
			}
		}
		for _, p := range c.plan.Resident {
			if h, ok := c.held[p.Tensor]; !ok || h.offset != p.Offset {
				return fmt.Errorf("%q does not end where it began", p.Tensor)
			}
		}
		if len(c.held) != len(c.plan.Resident) {
			return errors.New("it ends with more tensors than it began with")
		}
	}
	return nil
}

func (c *checker) step(i, now int) error {
	steps := len(c.trace.Steps)
	for _, name := range c.plan.Steps[i].Evict {
		h, ok := c.held[name]
		if !ok || h.ready >= now && now > 0 {
			return fmt.Errorf("%q is evicted before it has arrived", name)
		}
		c.count(Place{name, h.offset}, -1)
		delete(c.held, name)
	}
	for _, load := range c.plan.Steps[i].Load {
		if load.Due < 0 || load.Due >= steps || c.Prefetch == 0 && load.Due != i {
			return fmt.Errorf("%q cannot be due at step %d", load.Tensor, load.Due)
		}
		if err := c.hold(load.Place, now+(load.Due-i+steps)%steps); err != nil {
			return err
		}
	}
	for _, name := range c.trace.Steps[i] {
		if h, ok := c.held[name]; !ok || h.ready > now {
			return fmt.Errorf("%q is read before it has arrived", name)
		}
	}
	return nil
}

func (c *checker) hold(p Place, ready int) error {
	if _, ok := c.held[p.Tensor]; ok {
		return fmt.Errorf("%q is held twice", p.Tensor)
	}
	// Of the places that start below this one's end, those that do not end by its start overlap it.
	if low, high := c.edge(p.Offset), c.edge(c.end(p)); low < high && c.starts.below(high) > c.ends.below(low+1) {
		return fmt.Errorf("%q at %d overlaps another tensor", p.Tensor, p.Offset)
	}
	c.count(p, 1)
	c.held[p.Tensor] = holding{p.Offset, ready}
	return nil
}

func (c *checker) edge(offset int64) int {
	i, _ := slices.BinarySearch(c.edges, offset)
	return i
}

func (c *checker) count(p Place, n int) {
	if end := c.end(p); end > p.Offset {
		c.starts.add(c.edge(p.Offset), n)
		c.ends.add(c.edge(end), n)
	}
}

// chunks verifies that wherever a tensor of a chunk is placed, the next follows it.
func (c *checker) chunks() error {
	next := map[string]string{}
	for _, names := range c.plan.Chunks {
		for i := 1; i < len(names); i++ {
			next[names[i-1]] = names[i]
		}
	}
	places := c.allPlaces()
	for i, p := range places {
		if name, ok := next[p.Tensor]; ok && (i+1 == len(places) || places[i+1] != Place{name, c.end(p)}) {
			return fmt.Errorf("%q does not follow %q, which is in its chunk", name, p.Tensor)
		}
	}
	return nil
}

func (c *checker) summary() error {
	var loads, stores int
	var loaded, stored, top int64
	for _, step := range c.plan.Steps {
		loads, stores = loads+len(step.Load)-len(step.Blank), stores+len(step.Store)
		for _, load := range step.Load {
			loaded += c.trace.Tensors[load.Tensor]
		}
		for _, name := range step.Blank {
			loaded -= c.trace.Tensors[name]
		}
		for _, name := range step.Store {
			stored += c.trace.Tensors[name]
		}
	}
	if len(c.edges) > 0 {
		top = c.edges[len(c.edges)-1]
	}
	switch s := c.plan.Summary; {
	case s.Loads != loads || s.LoadedBytes != loaded:
		return errors.New("the summary miscounts the loads")
	case s.Stores != stores || s.StoredBytes != stored:
		return errors.New("the summary miscounts the stores")
	case s.Writes != c.trace.hasWrites():
		return errors.New("the summary misstates whether the trace has writes")
	case s.ArenaBytes != top:
		return errors.New("the summary misstates the size of the arena")
	case s.MinLoadedBytes > loaded:
		return errors.New("it loads less than its lower bound")
	case s.MinMovedBytes > loaded+stored:
		return errors.New("it moves less than its lower bound")
	}
	return nil
}

// A tally is a Fenwick tree of counts.
type tally []int

func (t tally) add(index, n int) {
	for i := index + 1; i < len(t); i += i & -i {
		t[i] += n
	}
}

func (t tally) below(index int) (sum int) {
	for i := index; i > 0; i -= i & -i {
		sum += t[i]
	}
	return sum
}
