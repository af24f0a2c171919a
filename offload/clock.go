package offload

import "math/bits"

// Modelled time is counted in ticks. A tick is the time to load or store one byte.

// computeTicks returns how long each step takes.
func (m *model) computeTicks() []int64 {
	var total int64
	for _, work := range m.work {
		total += work
	}
	all := mulDiv(m.read, m.Bandwidth, defaultComputeRate)
	if m.Compute > 0 {
		all = mulDiv(m.Compute.Nanoseconds(), m.Bandwidth, 1e9)
	}
	ticks := make([]int64, m.steps())
	for step, work := range m.work {
		ticks[step] = mulDiv(all, work, max(total, 1))
	}
	return ticks
}

// run returns how long an iteration takes once the loop is under way. One thread takes the
// stores and loads in order, none before its step is reached, and a step waits for the loads that
// are due. A blank load waits its turn too, because an earlier store may still need its place.
func (t *timetable) run() int64 {
	const iterations = 3
	compute := t.computeTicks()
	ready := make([]int64, t.steps()) // when the loads due at a step are done
	var start, now, thread int64
	for range iterations {
		start = now
		for step, loads := range t.loads {
			thread = max(thread, now)
			for _, s := range t.evict[step] {
				if t.stored(s) {
					thread += t.chunks[s.chunk].bytes
				}
			}
			for _, s := range loads {
				if t.loaded(s) {
					thread += t.chunks[s.chunk].bytes
				}
				ready[t.due(s)] = thread
			}
			now = max(now, ready[step]) + compute[step]
		}
	}
	return now - start
}

func (m *model) seconds(ticks int64) float64 { return float64(ticks) / float64(m.Bandwidth) }

// mulDiv returns a·b/c, which must fit.
func mulDiv(a, b, c int64) int64 {
	high, low := bits.Mul64(uint64(a), uint64(b))
	quotient, _ := bits.Div64(high, low, uint64(c))
	return int64(quotient)
}
