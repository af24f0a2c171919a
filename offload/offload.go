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

	t := found.of(m.Policy).issue()
	plan := t.plan()
	plan.Summary = summarize(t, found, bound)
	return plan, nil
}

// quickestPrefetch weighs overlap against the room that leads take from resident chunks,
// on a rough plan for each of a few values.
func (m *model) quickestPrefetch(chunks []group) int {
	prefetches := []int{0, 1, 2, 4, 8, 16, 32}
	ticks := parallel.Map(prefetches, func(prefetch int) int64 {
		p := newProblem(m, chunks, prefetch)
		return p.keepNone().keep(p.byLength()).place(longestFirst).issue().ticks()
	})
	return prefetches[slices.Index(ticks, slices.Min(ticks))]
}

// layouts holds the result of each policy.
type layouts struct{ best, static, belady, fifo *layout }

func (l layouts) of(policy Policy) *layout {
	return map[Policy]*layout{PolicyBest: l.best, PolicyBelady: l.belady, PolicyFIFO: l.fifo}[policy]
}

func (p *problem) solve() layouts {
	static, belady := p.pin(), p.follow(PolicyBelady)
	plain := parallel.Map([]*choice{static, belady, p.follow(PolicyFIFO)}, func(c *choice) *layout { return c.place(longestFirst) })
	best := slices.MinFunc(plain, func(a, b *layout) int { return cmp.Compare(a.loaded, b.loaded) })

	byLength := p.byLength()
	choices := []*choice{
		static.clone().keep(byLength),
		p.keepNone().keep(byLength),
		p.keepNone().keep(p.byMagnitude()),
		belady.clone().keep(byLength),
	}
	slices.SortStableFunc(choices, func(a, b *choice) int { return cmp.Compare(a.loaded, b.loaded) })
	for _, c := range choices {
		for _, by := range []weight{longestFirst, largestFirst} {
			if c.loaded >= best.loaded { // placing can only add to it
				break
			}
			if l := c.place(by); l.loaded < best.loaded {
				best = l
			}
		}
	}
	return layouts{best, plain[0], plain[1], plain[2]}
}

func summarize(t *timetable, found layouts, bound int64) Summary {
	s := Summary{
		Tensors: len(t.tensors), MinBudget: t.minimum, Prefetch: t.prefetch,
		LoadedBytes: t.loaded, MinLoadedBytes: bound,
		BestBytes: found.best.loaded, BeladyBytes: found.belady.loaded,
		FIFOBytes: found.fifo.loaded, StaticBytes: found.static.loaded,
		Seconds: t.seconds(t.ticks()), LoadSeconds: t.seconds(t.loaded),
	}
	for _, c := range t.chunks {
		s.TensorBytes += c.bytes
	}
	for _, stay := range t.stays {
		s.ArenaBytes = max(s.ArenaBytes, t.extent(stay).high)
		if c := t.chunks[stay.chunk]; stay.pinned {
			s.PinnedBytes += c.bytes
		} else {
			s.Loads += len(c.tensors)
		}
	}
	var compute int64
	for _, ticks := range t.computeTicks() {
		compute += ticks
	}
	s.ComputeSeconds = t.seconds(compute)
	return s
}
