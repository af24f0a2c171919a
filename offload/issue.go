package offload

import (
	"cmp"
	"slices"
)

// A timetable says at which step each stay of a layout is loaded and evicted.
type timetable struct {
	*layout
	resident     []stay
	evict, loads [][]stay // by step
	ticks        int64    // the modelled time of an iteration
}

// issue orders the loads as they are due, which suits a single reader, and starts each as soon as
// its place is free. No other stay can want that place in between, for it would be due earlier.
// Only if the user asked for no prefetch does a load wait until it is due.
func (l *layout) issue() *timetable {
	t := &timetable{layout: l, evict: make([][]stay, l.steps()), loads: make([][]stay, l.steps())}
	var queue []stay
	for _, s := range l.stays {
		if s.pinned {
			t.resident = append(t.resident, s)
		} else {
			step := (l.lastRead(s) + 1) % l.steps()
			queue, t.evict[step] = append(queue, s), append(t.evict[step], s)
		}
	}
	slices.SortFunc(queue, func(a, b stay) int {
		return cmp.Or(cmp.Compare(l.due(a), l.due(b)), cmp.Compare(a.chunk, b.chunk))
	})

	// A stay and a lead each last at most an iteration, so the fourth no longer shows the empty start.
	const iterations = 4
	var taken extents
	held := make([]*stay, len(l.chunks))
	leaves := make([]int, len(l.chunks)) // when the held stay is evicted
	next := 0
	for now := 0; now < iterations*l.steps() && len(queue) > 0; now++ {
		step := now % l.steps()
		for _, s := range t.evict[step] {
			if held[s.chunk] != nil && leaves[s.chunk] == now {
				taken.remove(l.extent(s))
				held[s.chunk] = nil
			}
		}
		t.loads[step] = t.loads[step][:0]
		for ; ; next++ {
			s := &queue[next%len(queue)]
			due := next/len(queue)*l.steps() + l.due(*s)
			if _, blocked := taken.blocker(l.extent(*s)); blocked || held[s.chunk] != nil || l.Prefetch == 0 && due > now {
				break
			}
			taken.add(l.extent(*s))
			held[s.chunk], leaves[s.chunk] = s, due+l.during(*s).length-s.lead
			t.loads[step] = append(t.loads[step], *s)
		}
	}
	for _, s := range held {
		if s != nil {
			t.resident = append(t.resident, *s)
		}
	}
	slices.SortStableFunc(t.resident, func(a, b stay) int { return cmp.Compare(a.offset, b.offset) })
	t.ticks = t.run()
	return t
}

// plan names the tensors of the chunks.
func (t *timetable) plan() *Plan {
	plan := &Plan{Steps: make([]Step, t.steps())}
	for _, s := range t.resident {
		plan.Resident = append(plan.Resident, t.places(s)...)
	}
	for i := range plan.Steps {
		step := &plan.Steps[i]
		for _, s := range t.evict[i] {
			step.Evict = append(step.Evict, t.chunks[s.chunk].names()...)
			if t.stored(s) {
				step.Store = append(step.Store, t.chunks[s.chunk].names()...)
			}
		}
		for _, s := range t.loads[i] {
			for _, place := range t.places(s) {
				step.Load = append(step.Load, Load{place, t.due(s)})
			}
			if !t.loaded(s) {
				step.Blank = append(step.Blank, t.chunks[s.chunk].names()...)
			}
		}
	}
	for _, c := range t.chunks {
		if len(c.tensors) > 1 {
			plan.Chunks = append(plan.Chunks, c.names())
		}
	}
	return plan
}

func (t *timetable) places(s stay) (places []Place) {
	offset := s.offset
	for _, tensor := range t.chunks[s.chunk].tensors {
		places = append(places, Place{tensor.name, offset})
		offset += tensor.size
	}
	return places
}

func (c *group) names() (names []string) {
	for _, tensor := range c.tensors {
		names = append(names, tensor.name)
	}
	return names
}
