package offload

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/parallel"
)

// NewPlan plans one iteration of a loop so that it moves few bytes. It fails with a
// [*BudgetError] if some step reads more than the budget holds.
func NewPlan(trace Trace, opts Options) (*Plan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	m, err := newModel(trace, opts.withDefaults())
	if err != nil {
		return nil, err
	}
	var (
		wg    sync.WaitGroup
		least bounds
	)
	wg.Go(func() { least = m.lowerBounds() })
	chunks, prefetch := m.group(), m.Prefetch
	if prefetch == AutoPrefetch {
		prefetch = m.quickestPrefetch(chunks)
	}
	found := newProblem(m, chunks, prefetch).solve()
	wg.Wait()

	t := found.of(m.Policy)
	plan := t.plan()
	plan.Summary = summarize(t, found, least)
	return plan, nil
}

// quickestPrefetch weighs overlap against the room that leads take from resident chunks,
// on a rough plan for each of a few values. It takes the shortest within 1% of the least time.
func (m *model) quickestPrefetch(chunks []group) int {
	prefetches := []int{0, 1, 2, 4, 8, 16, 32}
	if m.writes { // the update of one large tensor may take dozens of steps, and no time
		prefetches = append(prefetches, 64, 128)
	}
	ticks := parallel.Map(prefetches, func(prefetch int) int64 {
		p := newProblem(m, chunks, prefetch)
		return p.keepNone().keep(p.byLength()).place(largestFirst).issue().ticks
	})
	least := slices.Min(ticks)
	return prefetches[slices.IndexFunc(ticks, func(t int64) bool { return t <= least+least/100 })]
}
