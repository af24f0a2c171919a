package collective

// retry improves a schedule by dispatching its end again and again, with noise on the urgencies.
// The end is where a dispatch goes wrong, since few choices are left there. Now and then time is
// mirrored, which makes the beginning the end. Equal makespans are accepted, to keep moving.
func (p *problem) retry(s schedule, l *lanes, goal int64, work *budget) schedule {
	var rng dice
	forward := newDispatcher(p, l, work)
	d, mirror := forward, newDispatcher(p.mirrored(), l, work)
	meanCost := p.total/int64(len(p.cost)) + 1
	for s.makespan > goal && work.left() {
		if rng.below(8) == 0 {
			d, mirror = mirror, d
			s = d.timed(reversed(s.order))
		}
		noise := rng.below(meanCost * 4)
		for t, tail := range d.tail {
			d.urgency[t] = tail + rng.below(noise+2)
		}
		s = d.dispatch(s, rng.below(s.makespan)).shorter(s)
	}
	if d != forward {
		s = p.timed(reversed(s.order))
	}
	return s
}
