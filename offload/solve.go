package offload

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// results holds the outcome of each policy.
type results struct{ best, static, belady, fifo *timetable }

func (r results) of(policy Policy) *timetable {
	return map[Policy]*timetable{PolicyBest: r.best, PolicyBelady: r.belady, PolicyFIFO: r.fifo}[policy]
}

// solve runs the plain policies. Of all candidates that move no more than any of them, the best
// is the quickest. Without prefetch that is the one that moves least.
func (p *problem) solve() results {
	static, belady := p.pin(), p.follow(PolicyBelady)
	plain := parallel.Map([]*choice{static, belady, p.follow(PolicyFIFO)},
		func(c *choice) *timetable { return c.place(longestFirst).issue() })
	best := slices.MinFunc(plain, func(a, b *timetable) int { return cmp.Compare(a.moved, b.moved) })

	limit := best.moved
	consider := func(layouts []*layout) {
		layouts = slices.DeleteFunc(layouts, func(l *layout) bool { return l == nil || l.moved > limit })
		for _, t := range parallel.Map(layouts, (*layout).issue) {
			if cmp.Or(cmp.Compare(t.ticks, best.ticks), cmp.Compare(t.moved, best.moved)) < 0 {
				best = t
			}
		}
	}
	choices := p.candidates(static, belady)
	for _, c := range choices {
		// Placing only adds transfers, and an iteration takes at least a tick for each byte.
		if c.moved() > min(limit, best.ticks) || p.Prefetch == 0 && c.moved() >= best.moved {
			break
		}
		layouts := parallel.Map([]weight{longestFirst, largestFirst}, c.place)
		if min(layouts[0].moved, layouts[1].moved) > c.moved() {
			layouts = append(layouts, c.placeUncut(c.queue(earliestFirst)))
		}
		consider(layouts)
	}

	// Annealing wins back what placing has cost, so it is spared where that is next to nothing.
	if enough := choices[0].moved() + choices[0].moved()/1000; best.moved > enough && len(best.stays) <= maxRectangles {
		// A large discount suits many sizes and gaps, and a small one the few of a regular model.
		discounts := []int64{whole * 7 / 8, whole / 8}
		consider(parallel.Map(discounts, func(discount int64) *layout { return best.anneal(discount, enough) }))
	}
	return results{best, plain[0], plain[1], plain[2]}
}

// candidates returns good choices, from the one that moves least.
func (p *problem) candidates(static, belady *choice) []*choice {
	byLength := p.byLength()
	choices := distinct([]*choice{
		static.clone().keep(byLength),
		p.keepNone().keep(byLength),
		p.keepNone().keep(p.byMagnitude()),
		belady.clone().keep(byLength),
	})
	improved := parallel.Map(choices[:min(2, len(choices))], func(c *choice) *choice { return c.clone().improve(byLength) })

	// Belady's rule shuffles the chunks that it runs on, and a cycle has to put them all back.
	// So it is easiest to place when it runs on only the few that cannot be pinned.
	shuffled := static.clone().keep(p.byEnd())
	return distinct(slices.Concat(choices, improved, []*choice{shuffled}))
}

func distinct(choices []*choice) (unique []*choice) {
	for _, c := range choices {
		if !slices.ContainsFunc(unique, func(other *choice) bool { return slices.Equal(c.kept, other.kept) }) {
			unique = append(unique, c)
		}
	}
	slices.SortStableFunc(unique, func(a, b *choice) int { return cmp.Compare(a.moved(), b.moved()) })
	return unique
}
