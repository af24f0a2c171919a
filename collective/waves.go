package collective

import "slices"

// waves is a plan with barriers.
type waves struct {
	of   []int32 // by task, its wave
	cost []int64 // by wave, that of its costliest task
}

func (w waves) makespan() (sum int64) {
	for _, cost := range w.cost {
		sum += cost
	}
	return sum
}

// members returns the tasks of each wave.
func (w waves) members() lists {
	byTask := lists{w.of, indices(len(w.of) + 1)[1:]}
	return byTask.transpose(len(w.cost))
}

func (w waves) plan() *Plan {
	members := w.members()
	plan := &Plan{Order: ints(members.values), Starts: make([]int64, len(w.of)), Waves: make([][]int, len(w.cost))}
	rest, now := plan.Order, int64(0)
	for i, cost := range w.cost {
		size := len(members.of(int32(i)))
		plan.Waves[i], rest = slices.Clip(rest[:size]), rest[size:]
		for _, t := range plan.Waves[i] {
			plan.Starts[t] = now
		}
		now += cost
	}
	plan.Summary = Summary{Waves: len(w.cost), Makespan: now}
	return plan
}
