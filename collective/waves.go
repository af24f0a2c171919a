package collective

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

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
	byTask := lists{w.of, ints.Indices(len(w.of) + 1)[1:]}
	return byTask.transpose(len(w.cost))
}

func (w waves) plan() *Plan {
	members := w.members()
	plan := &Plan{Order: widened(members.values), Starts: make([]int64, len(w.of)), Waves: make([][]int, len(w.cost))}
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

// better returns the waves that end first, or else the fewer, or else w.
func (w waves) better(other waves) waves {
	if cmp.Or(cmp.Compare(other.makespan(), w.makespan()), len(other.cost)-len(w.cost)) < 0 {
		return other
	}
	return w
}

// longestFirst makes waves of tasks with like costs, so that few wait long at a barrier. Among
// equals it places first those whose actors are in most demand.
func (p *problem) longestFirst() waves {
	byDemand := sortedBy(p.rotated(), func(t int32) (demand int64) {
		for _, a := range p.actors.of(t) {
			demand -= p.load[a] / int64(len(p.names))
		}
		return demand
	})
	return p.firstFit(p.feasible(sortedBy(byDemand, func(t int32) int64 { return -p.tail[t] })), new(budget))
}

// rotated returns the tasks in the rounds of a tournament: in round k, sender i meets receiver
// i+k. Where every sender has the same to send to every receiver, as under FSDP, each round fills
// its waves exactly. Tasks with dependencies keep the order that their author gave them.
func (p *problem) rotated() []int32 {
	if !p.independent() {
		return p.given
	}
	var senders, receivers int64
	asSender, asReceiver := make([]int64, len(p.names)), make([]int64, len(p.names))
	seat := func(place, taken *int64) int64 {
		if *place == 0 {
			*taken++
			*place = *taken
		}
		return *place
	}
	offset := make([]int64, len(p.cost))
	for _, t := range p.given {
		actors := p.actors.of(t)
		offset[t] = seat(&asReceiver[actors[len(actors)-1]], &receivers) - seat(&asSender[actors[0]], &senders)
	}
	rounds := max(senders, receivers)
	return sortedBy(p.given, func(t int32) int64 { return (offset[t] + rounds) % rounds })
}

// refit improves waves by fitting their tasks again, wave by wave from the costliest, which is
// Culberson's iterated greedy colouring. Without dependencies no task then lands in a costlier
// wave than it was in, and some find room in an earlier one. Each time a task or two jump the
// line by a few waves, since a longer jump upsets all the waves between.
func (p *problem) refit(w waves, goal int64, work *budget) waves {
	var rng random.Source
	for w.makespan() > goal && work.left() {
		members, order := w.members(), make([]int32, 0, len(w.of))
		shuffled := sortedBy(ints.Indices(len(w.cost)), func(int32) int64 { return int64(rng.Below(1 << 32)) })
		for _, wave := range sortedBy(shuffled, func(wave int32) int64 { return -w.cost[wave] }) {
			order = append(order, members.of(wave)...)
		}
		reach := 6 * len(order) / len(w.cost)
		for range 1 + rng.Below(2) {
			from := rng.Below(len(order))
			to, t := max(from-rng.Below(reach), 0), order[from]
			copy(order[to+1:], order[to:from])
			order[to] = t
		}
		work.spend(stepsToSort * (len(w.cost) + len(p.after.values)))
		w = p.firstFit(p.feasible(order), work).better(w)
	}
	return w
}
