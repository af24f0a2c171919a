package collective

import (
	"cmp"
	"slices"
)

// NewPlan orders the tasks. A task that is not valid gives a [*TaskError].
func NewPlan(tasks []Task, opts Options) (*Plan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	p, err := newProblem(tasks)
	if err != nil {
		return nil, err
	}
	greedy := p.firstFit(p.given)
	var plan *Plan
	if opts.Waves {
		plan = greedy.plan()
	} else {
		plan = p.timed(greedy.members().values).plan()
	}
	s := &plan.Summary
	s.Tasks, s.Actors, s.Baseline = len(tasks), len(p.names), greedy.makespan()
	if len(tasks) > 0 {
		s.BottleneckLoad = slices.Max(p.load)
		s.Bottleneck = p.names[slices.Index(p.load, s.BottleneckLoad)]
	}
	s.LowerBound = s.BottleneckLoad
	return plan, nil
}

func (s schedule) plan() *Plan {
	order := ints(s.order)
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(s.starts[a], s.starts[b]) })
	return &Plan{Order: order, Starts: s.starts, Summary: Summary{Makespan: s.makespan}}
}

func ints(s []int32) []int {
	wide := make([]int, len(s))
	for i, v := range s {
		wide[i] = int(v)
	}
	return wide
}
