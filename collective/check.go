package collective

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Check verifies that a plan keeps the promises of [NewPlan] for these tasks and options. It
// replays each actor's blocking order, and compares the times that result with the plan's.
// It does not judge quality.
func Check(tasks []Task, opts Options, plan *Plan) error {
	if err := opts.Validate(); err != nil {
		return err
	}
	c := checker{tasks: tasks, opts: opts, plan: plan}
	for _, check := range []func() error{c.coverage, c.waves, c.replay, c.summary} {
		if err := check(); err != nil {
			return fmt.Errorf("invalid plan: %w", err)
		}
	}
	return nil
}

type checker struct {
	tasks []Task
	opts  Options
	plan  *Plan

	actors   map[string]*actorState
	makespan int64
}

type actorState struct {
	free, load int64
	lastWave   int // counted from 1
}

func (c *checker) coverage() error {
	p := c.plan
	if len(p.Order) != len(c.tasks) || len(p.Starts) != len(c.tasks) {
		return fmt.Errorf("it orders %d tasks and starts %d, but there are %d", len(p.Order), len(p.Starts), len(c.tasks))
	}
	seen := make([]bool, len(c.tasks))
	for _, t := range p.Order {
		if t < 0 || t >= len(seen) || seen[t] {
			return fmt.Errorf("the order has index %d twice or out of range", t)
		}
		seen[t] = true
	}
	if !slices.IsSortedFunc(p.Order, func(a, b int) int { return cmp.Compare(p.Starts[a], p.Starts[b]) }) {
		return errors.New("the order is not by ascending start")
	}
	return nil
}

func (c *checker) waves() error {
	p := c.plan
	switch {
	case len(p.Waves) != p.Summary.Waves:
		return errors.New("the summary miscounts the waves")
	case !c.opts.Waves && len(p.Waves) > 0:
		return errors.New("it has waves that were not asked for")
	case c.opts.Waves && !slices.Equal(slices.Concat(p.Waves...), p.Order):
		return errors.New("the waves are not the order cut into pieces")
	case slices.ContainsFunc(p.Waves, func(wave []int) bool { return len(wave) == 0 }):
		return errors.New("a wave is empty")
	}
	return nil
}

// replay runs the tasks in order. When one comes up, each of its actors has finished all its
// earlier tasks and is blocked on this one, so only a dependency on a later task could hang.
func (c *checker) replay() error {
	type outcome struct {
		end  int64
		wave int
	}
	stages, ended := c.plan.Waves, make(map[string]outcome, len(c.tasks))
	if !c.opts.Waves {
		stages = [][]int{c.plan.Order}
	}
	c.actors = map[string]*actorState{}
	for i, stage := range stages {
		barrier, wave := c.makespan, i+1
		for _, t := range stage {
			task, start := c.tasks[t], barrier
			for _, id := range task.After {
				other, ok := ended[id]
				if !ok || c.opts.Waves && other.wave == wave {
					return fmt.Errorf("task %q does not come after %q", task.ID, id)
				}
				start = max(start, other.end)
			}
			for _, name := range task.Actors {
				if c.actors[name] == nil {
					c.actors[name] = new(actorState)
				}
				actor := c.actors[name]
				if c.opts.Waves && actor.lastWave == wave {
					return fmt.Errorf("wave %d holds the actor %q twice", i, name)
				}
				start = max(start, actor.free)
				*actor = actorState{c.plan.Starts[t] + task.Cost, actor.load + task.Cost, wave}
			}
			if start != c.plan.Starts[t] {
				return fmt.Errorf("task %q would start at %d, not at %d", task.ID, start, c.plan.Starts[t])
			}
			ended[task.ID], c.makespan = outcome{start + task.Cost, wave}, max(c.makespan, start+task.Cost)
		}
	}
	return nil
}

func (c *checker) summary() error {
	s, largest := c.plan.Summary, int64(0)
	for _, actor := range c.actors {
		largest = max(largest, actor.load)
	}
	switch bottleneck := c.actors[s.Bottleneck]; {
	case s.Tasks != len(c.tasks) || s.Actors != len(c.actors):
		return errors.New("the summary miscounts tasks or actors")
	case s.Makespan != c.makespan:
		return fmt.Errorf("it ends at %d, but its summary says %d", c.makespan, s.Makespan)
	case s.BottleneckLoad != largest || s.Tasks > 0 && (bottleneck == nil || bottleneck.load != largest):
		return errors.New("the summary has the wrong bottleneck")
	case s.LowerBound < largest || s.LowerBound > s.Makespan || s.Makespan > s.Baseline:
		return errors.New("the largest load, the lower bound, the makespan and the baseline do not ascend")
	}
	return nil
}
