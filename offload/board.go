package offload

import (
	"cmp"
	"slices"
)

// A tile is a stay as a rectangle of steps and bytes. It is small, since searches pass over all.
type tile struct {
	extent
	start, length      int32 // start is within the iteration
	first, reads, lead int32 // as in a stay; no two tiles have the same first
	pinned             bool
}

func (t tile) size() int64 { return t.high - t.low }

// meets reports whether the tile has a step in common with an arc that starts within the iteration.
func (t *tile) meets(start, length, steps int32) bool {
	ahead := start - t.start
	if ahead < 0 {
		ahead += steps
	}
	return ahead < t.length || steps-ahead < length
}

// A board is a layout that can be changed, and changed back.
type board struct {
	*problem
	tiles   []tile // by offset
	changes []change
	work    int    // so far, in tiles looked at
	found   []tile // scratch
}

type change struct {
	tile
	put bool
}

func newBoard(l *layout) *board {
	b := &board{problem: l.problem}
	for _, s := range l.stays {
		b.tiles = append(b.tiles, b.tileOf(s))
	}
	slices.SortStableFunc(b.tiles, func(x, y tile) int { return cmp.Compare(x.low, y.low) })
	return b
}

func (b *board) tileOf(s stay) tile {
	during := b.during(s)
	return tile{
		b.extent(s), int32((during.start + b.steps()) % b.steps()), int32(during.length),
		int32(s.first), int32(s.reads), int32(s.lead), s.pinned,
	}
}

func (b *board) stayOf(t tile) stay {
	return stay{b.gaps[t.first].chunk, int(t.first), int(t.reads), int(t.lead), t.pinned, t.low}
}

func (b *board) stays() []stay {
	stays := make([]stay, len(b.tiles))
	for i, t := range b.tiles {
		stays[i] = b.stayOf(t)
	}
	b.work += 4 * len(stays)
	return stays
}

// startingAt returns the tile whose first read is the one before a gap.
func (b *board) startingAt(gap int) tile {
	b.work += len(b.tiles) / 2
	return b.tiles[slices.IndexFunc(b.tiles, func(t tile) bool { return int(t.first) == gap })]
}

// overlapping returns the tiles that have a step in common with t and a byte with an extent.
// They are in order, and valid until the next call.
func (b *board) overlapping(t tile, e extent) []tile {
	steps, below := int32(b.steps()), b.tiles[:firstFrom(b.tiles, e.high)]
	b.found = b.found[:0]
	for i := range below {
		if other := &below[i]; other.high > e.low && t.meets(other.start, other.length, steps) && other.size() > 0 {
			b.found = append(b.found, *other)
		}
	}
	b.work += len(below) + 2*len(b.found)
	return b.found
}

// beside returns the tiles that have a step in common with t, like overlapping.
func (b *board) beside(t tile) []tile { return b.overlapping(t, extent{0, b.Budget}) }

// firstFrom returns the index of the first tile that starts at an offset or above.
func firstFrom(tiles []tile, offset int64) int {
	i, _ := slices.BinarySearchFunc(tiles, offset, func(t tile, offset int64) int { return cmp.Compare(t.low, offset) })
	return i
}

func (b *board) put(t tile)  { b.changes = append(b.changes, b.apply(change{t, true})) }
func (b *board) lift(t tile) { b.changes = append(b.changes, b.apply(change{t, false})) }

func (b *board) apply(c change) change {
	b.work += 32 + len(b.tiles)/8
	i := firstFrom(b.tiles, c.low)
	if c.put {
		b.tiles = slices.Insert(b.tiles, i, c.tile)
	} else {
		i += slices.Index(b.tiles[i:], c.tile)
		b.tiles = slices.Delete(b.tiles, i, i+1)
	}
	return c
}

func (b *board) commit() { b.changes = b.changes[:0] }

// undo goes back to the last commit.
func (b *board) undo() {
	for _, c := range slices.Backward(b.changes) {
		b.apply(change{c.tile, !c.put})
	}
	b.commit()
}
