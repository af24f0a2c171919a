package offload

import "slices"

// push puts a stay at its offset, and finds other places for the reads that were there.
// It reports false as soon as that exceeds the allowance, and leaves the draft to be undone.
func (a *annealer) push(s stay) bool {
	a.displaced = a.displaced[:0]
	a.force(s)
	for len(a.displaced) > 0 && a.allowance >= 0 {
		last := len(a.displaced) - 1
		s, a.displaced = a.displaced[last], a.displaced[:last]

		// Cutting others is worth no more than cutting this one would cost.
		limit, at := a.allowance, a.longestGap(s, 0, s.reads-1)
		if s.reads > 1 {
			limit = min(limit, a.price(a.after(s.first, at)))
		}
		switch placed, ok := a.cheapest(s, limit); {
		case ok:
			a.force(placed)
		case s.reads == 1:
			return false
		default:
			rest := a.stayAfter(a.after(s.first, at), s.reads-at-1)
			s.reads = at + 1
			a.charge(rest, 1)
			a.displaced = append(a.displaced, s, rest)
		}
	}
	return a.allowance >= 0
}

// force puts a stay at its offset, and cuts what is in the way.
func (a *annealer) force(s stay) {
	t := a.rectangleOf(s)
	for _, other := range a.overlapping(t, t.extent) {
		a.lift(other)
		if a.cutAround(a.stayOf(other), t); a.allowance < 0 {
			return
		}
	}
	a.put(t)
}

// cutAround cuts a stay into pieces that can remain beside a rectangle, and pieces that are displaced.
func (a *annealer) cutAround(s stay, t rectangle) {
	a.work += 8 * s.reads
	meets := func(during arc) bool {
		return during.length > 0 && t.meets(int32((during.start+a.steps())%a.steps()), int32(during.length), int32(a.steps()))
	}
	piece := s
	if s.pinned {
		piece = a.stayAfter(a.gapAt(s.chunk, int(t.start)), 0)
		a.charge(piece, 1)
	}
	piece.reads = 1
	displaced := meets(a.during(piece))
	finish := func() {
		if piece.offset = s.offset; displaced {
			a.displaced = append(a.displaced, piece)
		} else {
			a.put(a.rectangleOf(piece))
		}
	}
	for range s.reads - 1 {
		gap := a.after(piece.first, piece.reads-1)
		g := a.gaps[gap]
		if next := meets(arc{g.to - g.lead, g.lead + 1}); next != displaced || !displaced && meets(g.idle()) {
			finish()
			piece, displaced = a.stayAfter(gap, 0), next
			a.charge(piece, 1)
		}
		piece.reads++
	}
	finish()
}

// gapAt returns the gap that follows a chunk's last read before a step.
func (p *problem) gapAt(chunk, step int) int {
	reads := p.chunks[chunk].reads
	i, _ := slices.BinarySearch(reads, step)
	if i == 0 {
		i = len(reads)
	}
	return p.first[chunk] + i - 1
}

// cheapest moves a stay to where it displaces no read and the gaps that it cuts cost least, and
// among those to the tightest fit. If that is above a limit, it reports false and moves nothing.
func (a *annealer) cheapest(s stay, limit int64) (_ stay, ok bool) {
	t := a.rectangleOf(s)
	others := a.beside(t)
	a.work += 8 * len(others)
	a.costs = a.costs[:0]
	for _, other := range others {
		a.costs = append(a.costs, a.costOfCutting(other, t, limit))
	}
	var low, tightest int64
	for i := 0; i <= len(others) && low+t.size() <= a.Budget; i++ {
		cost, end := int64(0), i
		for ; end < len(others) && others[end].low < low+t.size() && cost <= limit; end++ {
			if others[end].high > low {
				cost += a.costs[end]
			}
		}
		a.work += end - i
		if spare := a.lowOrTop(others[end:]) - low - t.size(); cost < limit || cost == limit && (!ok || spare < tightest) {
			s.offset, limit, tightest, ok = low, cost, spare, true
		}
		if i < len(others) {
			low = max(low, others[i].high)
		}
	}
	if ok && a.rng.Below(2) == 0 {
		s.offset += tightest // at the hole's other end
	}
	return s, ok
}

// costOfCutting returns the price of the one gap of other in which t lies. It is above the limit
// if there is none. A gap that has only just begun is a little cheaper, as by Belady's rule.
func (a *annealer) costOfCutting(other, t rectangle, limit int64) int64 {
	if other.size()*(whole-a.discount)/whole > limit {
		return limit + 1
	}
	a.work += 8
	gap := a.gapAt(a.gaps[other.first].chunk, int(t.start))
	idle := a.gaps[gap].idle()
	passed := int(t.start) - idle.start
	if passed < 0 {
		passed += a.steps()
	}
	if passed+int(t.length) > idle.length {
		return limit + 1
	}
	return a.price(gap) + other.size()/64/int64(idle.length)*int64(passed)
}
