package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// This file plans a step that has Prefixes or Sizes. The time of a batch is then no sum over its
// items, so the search works on rows and not on kinds.
//
//	items in a line ─▶ for several numbers of batches: place or cut ─▶ improve ─▶ the quickest

// The work that a search may do, as a number of rows looked at: so much in any case, and so much for
// each row of the step. With these limits a step of 32 rows is planned in well under a millisecond.
const (
	searchWork, searchWorkPerRow   = 40_000, 96
	improveWork, improveWorkPerRow = 6_000, 24
	trialWork                      = 1_500 // for improving each draft before drafts are compared
)

// A stepSearch looks for the quickest step.
type stepSearch struct {
	*meter
	items   []part // in a line, in which like items are neighbours
	filler  *part  // the quickest item
	forest  []tree // of the packed layout
	minTime int64
}

func planTimedStep(lengths []int32, opts Options) (*Plan, error) {
	opts = opts.withDefaults()
	counted, err := validateTimedStep(lengths, opts)
	if err != nil {
		return nil, err
	}
	byGroup := opts
	if !opts.grouped() {
		byGroup.GroupSize = 1
	}
	g, err := findGroups(lengths, &byGroup)
	if err != nil {
		return nil, err
	}

	m := newMeter(lengths, &opts)
	s := newStepSearch(m, m.itemsOf(g))
	best := s.search()
	if opts.DivideGroups {
		rows := slices.Sorted(slices.Values(g.rows))
		if len(rows) > len(s.items) {
			s = newStepSearch(m, m.itemsOf(groups{rows, ints.Indices(len(rows) + 1)}))
			if divided := s.search(); divided.isWorthDividing(best) {
				best = divided
			}
		}
	}
	plan := best.plan()
	plan.Summary.MinTime, plan.Summary.EmptySamples = s.minTime, counted.lost.EmptySamples
	return plan, nil
}

// validateTimedStep refuses what an epoch would refuse, and a step whose time could overflow.
func validateTimedStep(lengths []int32, opts Options) (*histogram, error) {
	plain, err := opts.withinGroups(lengths)
	if err != nil {
		return nil, err
	}
	counted, err := newHistogram(lengths, &plain, 0)
	if err != nil {
		return nil, err
	}
	c, longest := opts.clock(), opts.loadOf(int(slices.Max(lengths)))
	longest.cost += opts.Cost.Image * longest.tokens
	slowest := int64(slices.MaxFunc(c.sizes, bySlowdown).Slowdown)
	// No row costs more than three times the longest, with its padding, charges and overhead.
	if limit := never / 4 / int64(len(lengths)) / ints.CeilDiv(slowest, 1000); longest.cost+c.overhead > limit {
		return nil, errStepTooCostly
	}
	return counted, nil
}

// itemsOf makes each group an item. A group that may be divided, and must be, gives an item for
// each of its rows.
func (m *meter) itemsOf(g groups) (items []part) {
	for i := range g.len() {
		rows := g.members(i)
		if len(rows) == 0 {
			continue
		}
		item := part{rows, m.measure(rows)}
		switch {
		case m.time(item.bulk) < never:
			items = append(items, item)
		case !m.sharesAll && m.prefixes != nil && m.distinct(rows).tokens <= int64(m.MaxTokens) && len(rows) <= m.MaxSamples:
			m.sharesAll = true
			return m.itemsOf(g)
		default:
			for j := range rows {
				items = append(items, part{rows[j : j+1], m.measure(rows[j : j+1])})
			}
		}
	}
	return items
}

func newStepSearch(m *meter, items []part) *stepSearch {
	s := &stepSearch{meter: m, items: items}
	if m.Layout == LayoutPadded {
		slices.SortStableFunc(items, func(a, b part) int { return cmp.Compare(m.lengths[b.widest], m.lengths[a.widest]) })
	} else {
		slices.SortFunc(items, func(a, b part) int { return cmp.Compare(a.rows[0], b.rows[0]) })
	}
	s.filler = &items[0]
	for i := range items {
		if m.time(items[i].bulk) < m.time(s.filler.bulk) {
			s.filler = &items[i]
		}
	}
	s.minTime = s.leastTime()
	return s
}

// search tries several numbers of batches for each rank. Without Sizes it wants the least number.
func (s *stepSearch) search() *draft {
	s.work = 0
	enough := ints.CeilDiv(len(s.cutLine(s.items, never-1, s.MaxTokens)), s.Ranks)
	first := enough
	var best *draft
	if s.Layout == LayoutPadded {
		best = s.deal(s.cheapestCuts(), 0).improved(trialWork)
		first = best.accum
	} else if s.forest = s.plant(); s.Sizes != nil {
		first = ints.CeilDiv(s.wantedBatches(), s.Ranks)
	}

	tried, most := map[int]bool{}, ints.CeilDiv(len(s.items), s.Ranks)
	try := func(accum int) bool {
		spent := best != nil && s.work > searchWork+searchWorkPerRow*len(s.lengths)
		if accum < 1 || accum > most || tried[accum] || spent || s.Sizes == nil && accum > enough {
			return false
		}
		tried[accum] = true
		d := s.draftWith(accum, accum >= enough)
		if d == nil || best != nil && !d.isBetter(best) {
			return false
		}
		best = d
		return true
	}
	for accum := min(first, most); !try(accum) && best == nil && accum < enough; {
		accum = min(accum+1+accum/8, enough)
	}
	if best == nil { // Taking an item out of a full batch has made the rest share less.
		best = s.deal(s.cutLine(s.items, 0, 0), 0)
	}
	for stride := ints.CeilDiv(best.accum, 8); stride > 0; {
		if !try(best.accum-stride) && !try(best.accum+stride) {
			stride /= 2
		}
	}
	try(enough)
	return best.improved(improveWork + improveWorkPerRow*len(s.lengths))
}

// draftWith returns a draft with so many batches on each rank, or nil if it finds none.
func (s *stepSearch) draftWith(accum int, lineFits bool) *draft {
	var d *draft
	if s.Layout == LayoutPacked {
		d = s.placeForest(accum)
	}
	if d == nil && lineFits {
		d = s.deal(s.levelCuts(accum*s.Ranks), accum)
	}
	if d == nil {
		return nil
	}
	return d.improved(trialWork)
}

// leastTime returns a time that no step of these items can undercut. It ignores what sharing costs.
func (s *stepSearch) leastTime() int64 {
	var (
		rows  []int32
		alone int64 // the time of the slowest item
	)
	for _, item := range s.items {
		l := s.distinct(item.rows)
		rows, alone = append(rows, item.rows...), max(alone, perMille(l.cost+s.clock.overhead, s.clock.leastSlowdown(l.tokens)))
	}
	slices.Sort(rows)
	total, least := s.distinct(rows), s.clock.leastSlowdown(0)
	total.cost += s.leastImageCost(rows)

	// Each token pays for a part of its batch's overhead, or else for a larger batch's slowdown.
	surcharge := int64(never)
	for _, size := range s.clock.sizes {
		slowing := perMille(s.Cost.Token*total.tokens, int64(size.Slowdown)-least)
		overhead, tokens := perMille(s.clock.overhead, int64(size.Slowdown)), int64(size.Tokens)
		surcharge = min(surcharge, slowing+overhead*(total.tokens/tokens)+mulDiv(overhead, total.tokens%tokens, tokens))
	}

	// Dividing a tree among n ranks repeats at least the n-1 shortest prefixes of neighbouring rows.
	repeated := make([]int64, len(rows))
	for i := 1; i < len(rows); i++ {
		repeated[i] = s.Cost.between(0, s.prefixes.common(rows[i-1], rows[i]))
	}
	slices.Sort(repeated)
	accum := ints.CeilDiv(total.tokens, int64(s.Ranks*s.MaxTokens))
	shared := int64(never)
	for i, cost := range repeated[:min(s.Ranks, len(s.items))] {
		total.cost += cost
		ranks, work := int64(i+1), perMille(total.cost, least)
		shared = min(shared, max((work+surcharge)/ranks, work/ranks+accum*perMille(s.clock.overhead, least)))
	}
	// The time of each batch is rounded down, which the sums above were not.
	return max(alone, shared-int64(ints.CeilDiv(len(s.items), min(s.Ranks, len(s.items))))-1)
}

// distinct returns the load of some rows that share all they can, at no charge and without padding
// or images.
func (m *meter) distinct(rows []int32) (sum load) {
	for i, row := range rows {
		if sum = sum.plus(m.loadOf(int(m.lengths[row]))); i > 0 {
			common := m.prefixes.common(rows[i-1], row)
			sum = sum.minus(load{common, 0, m.Cost.between(0, common)})
		}
	}
	return sum
}
