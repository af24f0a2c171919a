package collective

// A schedule is an order with the times that follow from it.
type schedule struct {
	order    []int32
	starts   []int64 // by task
	makespan int64
}

// timed starts each task of a feasible order as early as that order allows.
func (p *problem) timed(order []int32) schedule {
	s := schedule{order: order, starts: make([]int64, len(order))}
	free := make([]int64, len(p.names))
	for _, t := range order {
		var start int64
		actors := p.actors.of(t)
		for _, a := range actors {
			start = max(start, free[a])
		}
		for _, other := range p.after.of(t) {
			start = max(start, s.starts[other]+p.cost[other])
		}
		end := start + p.cost[t]
		for _, a := range actors {
			free[a] = end
		}
		s.starts[t], s.makespan = start, max(s.makespan, end)
	}
	return s
}

// shorter returns the schedule that ends first, or s if neither does.
func (s schedule) shorter(other schedule) schedule {
	if other.makespan < s.makespan {
		return other
	}
	return s
}

func (s schedule) plan() *Plan {
	order := sortedBy(s.order, func(t int32) int64 { return s.starts[t] })
	return &Plan{Order: widened(order), Starts: s.starts, Summary: Summary{Makespan: s.makespan}}
}
