package collective

import "github.com/lockstep/lockstep/internal/random"

// retry improves a schedule by dispatching its end again and again, with noise on the urgencies.
// The end is where a dispatch goes wrong, since few choices are left there. Now and then time is
// mirrored, which makes the beginning the end. Equal makespans are accepted, to keep moving.
func (p *problem) retry(s schedule, l *lanes, goal int64, work *budget) schedule {
	var rng random.Source
	forward := newDispatcher(p, l, work)
	d, mirror := forward, newDispatcher(p.mirrored(), l, work)
	meanCost := p.total/int64(len(p.cost)) + 1
	for s.makespan > goal && work.left() {
		if rng.Below(8) == 0 {
			d, mirror = mirror, d
			s = d.timed(reversed(s.order))
		}
		noise := rng.Below(int(meanCost * 4))
		for t, tail := range d.tail {
			d.urgency[t] = tail + int64(rng.Below(noise+2))
		}
		s = d.dispatch(s, int64(rng.Below(int(s.makespan)))).shorter(s)
	}
	if d != forward {
		s = p.timed(reversed(s.order))
	}
	return s
}
