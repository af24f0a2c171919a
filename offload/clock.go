package offload

import "math/bits"

// Modelled time is counted in ticks. A tick is the time to load one byte.

// computeTicks returns how long each step takes.
func (m *model) computeTicks() []int64 {
	var total int64
	for _, bytes := range m.work {
		total += bytes
	}
	all := mulDiv(total, m.Bandwidth, defaultComputeRate)
	if m.Compute > 0 {
		all = mulDiv(m.Compute.Nanoseconds(), m.Bandwidth, 1e9)
	}
	ticks := make([]int64, m.steps())
	for step, bytes := range m.work {
		ticks[step] = mulDiv(all, bytes, max(total, 1))
	}
	return ticks
}

// run returns how long an iteration takes once the loop is under way. One reader takes the
// loads in order, none before its step is reached, and a step waits for those that are due.
func (t *timetable) run() int64 {
	const iterations = 3
	compute := t.computeTicks()
	ready := make([]int64, t.steps()) // when the loads due at a step are done
	var start, now, reader int64
	for range iterations {
		start = now
		for step, loads := range t.loads {
			for _, s := range loads {
				reader = max(reader, now) + t.chunks[s.chunk].bytes
				ready[t.due(s)] = reader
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
