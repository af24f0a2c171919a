package collective

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/defaults"
)

// The work that each stage may do at the default effort.
const (
	maxDispatchSteps  = 300e6
	dispatchStepsEach = 5000 // for each task
	refitSteps        = 10e6
	retrySteps        = 25e6
	exactSteps        = 50e6
	maxExactConflicts = 4000
	manyTasks         = 1000
	closeEnough       = 2000 // refit and retry stop within one part in so many of the bound
)

// NewPlan orders the tasks. A task that is not valid gives a [*TaskError].
func NewPlan(tasks []Task, opts Options) (*Plan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	switch {
	case len(tasks) == 0 && opts.Waves:
		return waves{}.plan(), nil
	case len(tasks) == 0:
		return schedule{}.plan(), nil
	}
	p, err := newProblem(tasks)
	if err != nil {
		return nil, err
	}

	s := solver{problem: p, effort: cmp.Or(opts.Effort, defaults.Effort)}
	s.draft()
	var plan *Plan
	if opts.Waves {
		plan = s.bestWaves().plan()
	} else {
		plan = s.bestSchedule().plan()
	}

	sum := &plan.Summary
	sum.Tasks, sum.Actors = len(tasks), len(p.names)
	sum.LowerBound, sum.Baseline = s.bound, s.greedy.makespan()
	sum.BottleneckLoad = slices.Max(p.load)
	sum.Bottleneck = p.names[slices.Index(p.load, sum.BottleneckLoad)]
	return plan, nil
}

type solver struct {
	*problem
	effort int
	bound  int64
	lanes  *lanes

	greedy, longest waves
	dispatched      *schedule // nil if it would take too long
}

// draft makes the plans that take one pass each. None of them is always the best.
func (s *solver) draft() {
	var wg sync.WaitGroup
	wg.Go(func() { s.greedy, s.bound = s.firstFit(s.given, new(budget)), s.lowerBound() })
	wg.Go(func() { s.longest = s.longestFirst() })
	s.lanes = s.findLanes()
	limit := min(budget(len(s.cost))*dispatchStepsEach+retrySteps, maxDispatchSteps)
	if s.lanes.steps <= allowance(limit, max(s.effort, defaults.Effort)) {
		s.dispatched = new(newDispatcher(s.problem, s.lanes, new(budget)).dispatch(s.timed(s.given), 0))
	}
	wg.Wait()
}

func (s *solver) bestSchedule() schedule {
	unbarred := func(w waves) schedule { return s.timed(w.members().values) }
	best := unbarred(s.greedy).shorter(unbarred(s.longest))
	if s.dispatched != nil && s.dispatched.makespan <= best.makespan {
		best = *s.dispatched
	} else if best.makespan > s.goal() {
		best = best.shorter(unbarred(s.refit(s.longest, s.goal(), s.allow(refitSteps))))
	}
	if s.effort == defaults.MinEffort {
		return best
	}

	small := len(s.cost) <= manyTasks && s.conflicts() <= maxExactConflicts*max(1, s.effort-defaults.Effort+1)
	work := s.allow(retrySteps)
	if small {
		*work /= 10 // the exact search needs only a fair start
	}
	if s.lanes.steps <= *work {
		best = s.retry(best, s.lanes, s.goal(), work)
	}
	if small {
		best, s.bound = s.searchExactly(best, s.bound, s.allow(exactSteps))
	}
	return best
}

func (s *solver) bestWaves() waves {
	best := s.greedy.better(s.longest)
	if s.dispatched != nil {
		best = best.better(s.firstFit(s.dispatched.order, new(budget)))
	}
	return s.refit(best, s.goal(), s.allow(refitSteps))
}

// goal is the makespan that is not worth improving on at this effort.
func (s *solver) goal() int64 { return s.bound + s.bound/int64(s.scaled(closeEnough)) }

func (s *solver) allow(steps budget) *budget {
	if s.effort == defaults.MinEffort {
		return new(budget)
	}
	return new(s.scaled(steps))
}

// scaled adapts a measure of care to the effort. Among many tasks a search gains little, since a
// few misplaced ones hardly count.
func (s *solver) scaled(care budget) budget {
	if len(s.cost) > manyTasks {
		care /= 4
	}
	return allowance(care, s.effort)
}
