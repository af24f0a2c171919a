package pack

import (
	"cmp"
	"slices"
)

// A piece is a span of one of a round's items.
type piece struct {
	item int
	span
}

func (a piece) compare(b piece) int {
	if a.item != b.item {
		return a.item - b.item
	}
	return cmp.Compare(a.from, b.from)
}

// A batch is what one rank holds of a round.
type batch struct {
	pieces  []piece
	load          // its cost includes fetching
	fetched int64 // tokens
}

type round []batch

func (r round) time() (slowest int64) {
	for _, b := range r {
		slowest = max(slowest, b.cost)
	}
	return slowest
}

func (r round) communicates() bool {
	return slices.ContainsFunc(r, func(b batch) bool { return b.fetched > 0 })
}

// stepTime returns the time of a step. Ranks wait for each other at its end, and all through a
// round in which they exchange keys.
func stepTime(rounds []round) (time int64) {
	alone := make([]int64, len(rounds[0])) // since they last waited
	for _, r := range rounds {
		if r.communicates() {
			time += slices.Max(alone) + r.time()
			clear(alone)
			continue
		}
		for rank, b := range r {
			alone[rank] += b.cost
		}
	}
	return time + slices.Max(alone)
}

// batchOf puts pieces in order, merges those that touch, and counts what they take up.
func (c *cutter) batchOf(pieces []piece) batch {
	slices.SortFunc(pieces, piece.compare)
	b := batch{pieces: pieces[:0]}
	var held []span
	for len(pieces) > 0 {
		i := pieces[0].item
		for held = held[:0]; len(pieces) > 0 && pieces[0].item == i; pieces = pieces[1:] {
			if last := len(held) - 1; last >= 0 && held[last].to == pieces[0].from {
				held[last].to = pieces[0].to
			} else {
				held = append(held, pieces[0].span)
			}
		}
		it := &c.items[i]
		for _, s := range held {
			b.pieces, b.load = append(b.pieces, piece{i, s}), b.plus(load{s.tokens(), 0, it.work(s, &c.Cost)})
		}
		if b.samples += it.samples; held[len(held)-1].from > 0 {
			b.fetched += it.fetched(held, &c.Cost)
		}
	}
	b.cost += c.Cost.Fetch * b.fetched
	return b
}

func (o *Options) withinBudget(r round) bool {
	return !slices.ContainsFunc(r, func(b batch) bool { return !o.fits(b.load) })
}
