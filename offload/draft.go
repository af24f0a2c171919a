package offload

import (
	"cmp"
	"slices"
)

// A rectangle is the steps and bytes that a stay takes. It is small, since searches pass over all.
type rectangle struct {
	extent
	start, length      int32 // start is within the iteration
	first, reads, lead int32 // as in a stay; no two rectangles have the same first
	pinned             bool
}

func (r rectangle) size() int64 { return r.high - r.low }

// meets reports whether the rectangle has a step in common with an arc that starts within the iteration.
func (r *rectangle) meets(start, length, steps int32) bool {
	ahead := start - r.start
	if ahead < 0 {
		ahead += steps
	}
	return ahead < r.length || steps-ahead < length
}

// A draft is a layout that can be changed, and changed back.
type draft struct {
	*problem
	rectangles []rectangle // by offset
	changes    []change
	work       int         // so far, in rectangles looked at
	found      []rectangle // scratch
}

type change struct {
	rectangle
	put bool
}

func newDraft(l *layout) *draft {
	d := &draft{problem: l.problem}
	for _, s := range l.stays {
		d.rectangles = append(d.rectangles, d.rectangleOf(s))
	}
	slices.SortStableFunc(d.rectangles, func(x, y rectangle) int { return cmp.Compare(x.low, y.low) })
	return d
}

func (d *draft) rectangleOf(s stay) rectangle {
	during := d.during(s)
	return rectangle{
		d.extent(s), int32((during.start + d.steps()) % d.steps()), int32(during.length),
		int32(s.first), int32(s.reads), int32(s.lead), s.pinned,
	}
}

func (d *draft) stayOf(r rectangle) stay {
	return stay{d.gaps[r.first].chunk, int(r.first), int(r.reads), int(r.lead), r.pinned, r.low}
}

func (d *draft) stays() []stay {
	stays := make([]stay, len(d.rectangles))
	for i, r := range d.rectangles {
		stays[i] = d.stayOf(r)
	}
	d.work += 4 * len(stays)
	return stays
}

// startingAt returns the rectangle whose first read is the one before a gap.
func (d *draft) startingAt(gap int) rectangle {
	d.work += len(d.rectangles) / 2
	return d.rectangles[slices.IndexFunc(d.rectangles, func(r rectangle) bool { return int(r.first) == gap })]
}

// overlapping returns the rectangles that have a step in common with r and a byte with an extent.
// They are in order, and valid until the next call.
func (d *draft) overlapping(r rectangle, e extent) []rectangle {
	steps, below := int32(d.steps()), d.rectangles[:firstFrom(d.rectangles, e.high)]
	d.found = d.found[:0]
	for i := range below {
		if other := &below[i]; other.high > e.low && r.meets(other.start, other.length, steps) && other.size() > 0 {
			d.found = append(d.found, *other)
		}
	}
	d.work += len(below) + 2*len(d.found)
	return d.found
}

// beside returns the rectangles that have a step in common with r, like overlapping.
func (d *draft) beside(r rectangle) []rectangle { return d.overlapping(r, extent{0, d.Budget}) }

// firstFrom returns the index of the first rectangle that starts at an offset or above.
func firstFrom(rectangles []rectangle, offset int64) int {
	i, _ := slices.BinarySearchFunc(rectangles, offset, func(r rectangle, offset int64) int { return cmp.Compare(r.low, offset) })
	return i
}

func (d *draft) put(r rectangle)  { d.changes = append(d.changes, d.apply(change{r, true})) }
func (d *draft) lift(r rectangle) { d.changes = append(d.changes, d.apply(change{r, false})) }

func (d *draft) apply(c change) change {
	d.work += 32 + len(d.rectangles)/8
	i := firstFrom(d.rectangles, c.low)
	if c.put {
		d.rectangles = slices.Insert(d.rectangles, i, c.rectangle)
	} else {
		i += slices.Index(d.rectangles[i:], c.rectangle)
		d.rectangles = slices.Delete(d.rectangles, i, i+1)
	}
	return c
}

func (d *draft) commit() { d.changes = d.changes[:0] }

// undo goes back to the last commit.
func (d *draft) undo() {
	for _, c := range slices.Backward(d.changes) {
		d.apply(change{c.rectangle, !c.put})
	}
	d.commit()
}
