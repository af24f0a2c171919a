package offload

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/parallel"
)

// NewPlan plans one iteration of a loop so that it loads few bytes. It fails with a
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
		bound int64
	)
	wg.Go(func() { bound = m.lowerBound() })
	chunks, prefetch := m.group(), m.Prefetch
	if prefetch == AutoPrefetch {
		prefetch = m.quickestPrefetch(chunks)
	}
	found := newProblem(m, chunks, prefetch).solve()
	wg.Wait()

	t := found.of(m.Policy)
	plan := t.plan()
	plan.Summary = summarize(t, found, bound)
	return plan, nil
}

// quickestPrefetch weighs overlap against the room that leads take from resident chunks,
// on a rough plan for each of a few values. It takes the shortest within 1% of the least time.
func (m *model) quickestPrefetch(chunks []group) int {
	prefetches := []int{0, 1, 2, 4, 8, 16, 32}
	ticks := parallel.Map(prefetches, func(prefetch int) int64 {
		p := newProblem(m, chunks, prefetch)
		return p.keepNone().keep(p.byLength()).place(largestFirst).issue().ticks
	})
	least := slices.Min(ticks)
	return prefetches[slices.IndexFunc(ticks, func(t int64) bool { return t <= least+least/100 })]
}

// results holds the outcome of each policy.
type results struct{ best, static, belady, fifo *timetable }

func (r results) of(policy Policy) *timetable {
	return map[Policy]*timetable{PolicyBest: r.best, PolicyBelady: r.belady, PolicyFIFO: r.fifo}[policy]
}

// solve runs the plain policies. Of all candidates that load no more than any of them, the best
// is the quickest. Without prefetch that is the one that loads least.
func (p *problem) solve() results {
	static, belady := p.pin(), p.follow(PolicyBelady)
	plain := parallel.Map([]*choice{static, belady, p.follow(PolicyFIFO)},
		func(c *choice) *timetable { return c.place(longestFirst).issue() })
	best := slices.MinFunc(plain, func(a, b *timetable) int { return cmp.Compare(a.loaded, b.loaded) })

	limit := best.loaded
	for _, c := range p.candidates(static, belady) {
		// Placing only adds loads, and an iteration takes at least a tick for each byte.
		if c.loaded > min(limit, best.ticks) || p.Prefetch == 0 && c.loaded >= best.loaded {
			break
		}
		for _, t := range parallel.Map([]weight{longestFirst, largestFirst}, func(by weight) *timetable { return c.place(by).issue() }) {
			if t.loaded <= limit && cmp.Or(cmp.Compare(t.ticks, best.ticks), cmp.Compare(t.loaded, best.loaded)) < 0 {
				best = t
			}
		}
	}
	return results{best, plain[0], plain[1], plain[2]}
}

// candidates returns good choices, from the one that loads least.
func (p *problem) candidates(static, belady *choice) []*choice {
	byLength := p.byLength()
	choices := distinct([]*choice{
		static.clone().keep(byLength),
		p.keepNone().keep(byLength),
		p.keepNone().keep(p.byMagnitude()),
		belady.clone().keep(byLength),
	})
	improved := parallel.Map(choices[:min(2, len(choices))], func(c *choice) *choice { return c.clone().improve(byLength) })
	return distinct(append(choices, improved...))
}

func distinct(choices []*choice) (unique []*choice) {
	for _, c := range choices {
		if !slices.ContainsFunc(unique, func(other *choice) bool { return slices.Equal(c.kept, other.kept) }) {
			unique = append(unique, c)
		}
	}
	slices.SortStableFunc(unique, func(a, b *choice) int { return cmp.Compare(a.loaded, b.loaded) })
	return unique
}
