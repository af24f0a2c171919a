package offload

import (
	"cmp"
	"math"
	"slices"
)

// A stay covers consecutive reads of one chunk.
type stay struct {
	chunk  int
	first  int // the gap after its first read
	reads  int
	lead   int
	pinned bool
	offset int64
}

// A layout is a plan in terms of stays.
type layout struct {
	*problem
	stays []stay
	moved int64 // the bytes loaded and stored
}

func (p *problem) due(s stay) int      { return p.gaps[s.first].from }
func (p *problem) lastGap(s stay) *gap { return &p.gaps[p.after(s.first, s.reads-1)] }
func (p *problem) lastRead(s stay) int { return p.lastGap(s).from }

// loaded reports whether a stay begins by loading bytes.
func (p *problem) loaded(s stay) bool { return !s.pinned && !p.gaps[p.after(s.first, -1)].dead }

// stored reports whether a stay ends with a store: it has a write whose result is needed later.
func (p *problem) stored(s stay) bool {
	last := p.lastGap(s)
	return !s.pinned && !last.dead && last.version != unwritten && last.age < s.reads
}

// ledgerOf counts the bytes that stays move.
func (p *problem) ledgerOf(stays []stay) ledger {
	bill := p.newLedger()
	for _, s := range stays {
		if !s.pinned {
			bill.book(p.after(s.first, -1), 1)
		}
	}
	return bill
}

func (p *problem) extent(s stay) extent { return extent{s.offset, s.offset + p.chunks[s.chunk].size} }

func (p *problem) during(s stay) arc {
	if s.pinned {
		return arc{0, p.steps()}
	}
	return arc{p.due(s) - s.lead, s.lead + (p.lastRead(s)-p.due(s)+p.steps())%p.steps() + 1}
}

// stayAfter returns the stay of so many reads that begins when a gap ends.
func (p *problem) stayAfter(gap, reads int) stay {
	return stay{chunk: p.gaps[gap].chunk, first: p.after(gap, 1), reads: reads, lead: p.gaps[gap].lead}
}

func (c *choice) stays() (stays []stay) {
	for i, first := range c.first {
		reads := len(c.chunks[i].reads)
		if !slices.Contains(c.kept[first:first+reads], false) {
			stays = append(stays, stay{chunk: i, first: first, reads: reads, pinned: true})
		}
		for gap := first; gap < first+reads; gap++ {
			if !c.kept[gap] {
				n := 1
				for c.kept[c.after(gap, n)] {
					n++
				}
				stays = append(stays, c.stayAfter(gap, n))
			}
		}
	}
	return stays
}

// A weight says how early to place a stay of some steps and size.
type weight func(during arc, size int64) int64

// longestFirst stacks nested stays, such as those of a forward and a backward pass, without a hole.
func longestFirst(during arc, _ int64) int64 { return int64(during.length) }

// largestFirst suits stays that overlap without nesting: the small ones fill the holes.
func largestFirst(_ arc, size int64) int64 { return size }

// earliestFirst leaves no hole between stays of one size, unless they last into the next iteration.
func earliestFirst(during arc, _ int64) int64 { return -int64(during.start) }

// queue returns the stays in the order in which to place them, pinned chunks first.
func (c *choice) queue(by weight) []stay {
	type weighed struct {
		stay
		weight int64
	}
	stays := c.stays()
	entries := make([]weighed, len(stays))
	for i, s := range stays {
		entries[i] = weighed{s, by(c.during(s), c.chunks[s.chunk].size)}
		if s.pinned {
			entries[i].weight = math.MaxInt64
		}
	}
	slices.SortFunc(entries, func(a, b weighed) int {
		return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(c.size(b.first), c.size(a.first)),
			cmp.Compare(c.due(a.stay), c.due(b.stay)), cmp.Compare(a.first, b.first))
	})
	for i, e := range entries {
		stays[i] = e.stay
	}
	return stays
}

// placeUncut gives each stay in turn the lowest offset that is free. It returns nil if one finds none.
func (c *choice) placeUncut(stays []stay) *layout {
	arena := newArena(c.steps())
	for i := range stays {
		s := &stays[i]
		if s.offset = arena.lowest(c.during(*s), c.size(s.first)); c.extent(*s).high > c.Budget {
			return nil
		}
		arena.take(c.during(*s), c.extent(*s))
	}
	return &layout{c.problem, stays, c.moved()}
}

// place is like placeUncut, but a stay that finds no offset gives up its lead, and then is cut
// in two, at the price of another load.
//
// That always ends well, because at each step the top of the arena is reserved for the reads
// that have no place yet. A stay of one read can at worst take its own reservation.
// But a reservation may bar a place that its read will not need, so it is the second resort.
func (c *choice) place(by weight) *layout {
	stays := c.queue(by)
	if l := c.placeUncut(stays); l != nil {
		return l
	}
	p := placer{
		layout: &layout{problem: c.problem},
		arena:  newArena(c.steps()), ceiling: newProfile(c.model.room(c.chunks)),
	}
	for _, s := range stays {
		p.put(s)
	}
	p.moved = p.ledgerOf(p.stays).moved
	return p.layout
}

type placer struct {
	*layout
	arena   *arena
	ceiling profile // by step, where the reservation begins
}

func (p *placer) put(s stay) {
	size := p.chunks[s.chunk].size
	p.raiseCeiling(s, size)
	for {
		during := p.during(s)
		if s.offset = p.arena.lowest(during, size); s.offset+size <= p.ceiling.min(during) {
			p.arena.take(during, p.extent(s))
			p.stays = append(p.stays, s)
			return
		}
		if s.lead == 0 {
			break
		}
		s.lead /= 2
	}
	p.raiseCeiling(s, -size)
	p.cut(s)
}

func (p *placer) raiseCeiling(s stay, amount int64) {
	for i := range s.reads {
		p.ceiling.add(arc{p.gaps[p.after(s.first, i)].from, 1}, amount)
	}
}

// cut opens a stay at its longest gap. It spares the ends, so that cuts nest only logarithmically.
func (p *placer) cut(s stay) {
	low, high := s.reads/8, s.reads-1-s.reads/8
	if s.pinned {
		low, high = 0, s.reads
	}
	at := p.longestGap(s, low, high)
	gap := p.after(s.first, at)
	if s.pinned {
		p.put(p.stayAfter(gap, s.reads))
		return
	}
	p.put(p.stayAfter(p.after(s.first, -1), at+1))
	p.put(p.stayAfter(gap, s.reads-at-1))
}

// longestGap returns which of a stay's gaps in [low, high) is idle longest, or low if there is none.
func (p *problem) longestGap(s stay, low, high int) int {
	at := low
	for i := low; i < high; i++ {
		if p.gaps[p.after(s.first, i)].idle().length > p.gaps[p.after(s.first, at)].idle().length {
			at = i
		}
	}
	return at
}
