package reshard

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/defaults"
)

// order gives each transfer a step and modelled times. A rank is two actors, one that sends and
// one that receives, and each transfer costs 1, so the time at which it starts is its step.
func order(plan *Plan, ranks int, opts Options) error {
	out, in := make([]string, ranks), make([]string, ranks)
	for rank := range ranks {
		out[rank], in[rank] = "from "+strconv.Itoa(rank), "to "+strconv.Itoa(rank)
	}
	n := len(plan.Transfers)
	tasks, ids, actors := make([]collective.Task, n), make([]string, n), make([][2]string, n)
	for i, t := range plan.Transfers {
		ids[i], actors[i] = strconv.Itoa(i), [2]string{out[t.From], in[t.To]}
		tasks[i] = collective.Task{ID: ids[i], Actors: actors[i][:], Cost: 1}
		if t.Relay {
			tasks[i].After = ids[i-1 : i]
		}
	}
	schedule, err := collective.NewPlan(tasks, collective.Options{Effort: defaults.MinEffort})
	if err != nil {
		return err
	}
	for i, start := range schedule.Starts {
		plan.Transfers[i].Step = int(start)
	}
	slices.SortFunc(plan.Transfers, func(a, b Transfer) int { return cmp.Or(a.Step-b.Step, a.From-b.From) })
	simulate(plan, ranks, opts)
	return nil
}

// simulate starts each transfer when both its ranks have finished their earlier steps.
func simulate(plan *Plan, ranks int, opts Options) {
	free := make([]int64, ranks)
	for rest := plan.Transfers; len(rest) > 0; {
		n := 0
		for ; n < len(rest) && rest[n].Step == rest[0].Step; n++ {
			t := &rest[n]
			t.Start = max(free[t.From], free[t.To])
			t.End = t.Start + opts.duration(plan.Buckets[t.Bucket].Bytes)
		}
		for _, t := range rest[:n] {
			free[t.From], free[t.To] = max(free[t.From], t.End), max(free[t.To], t.End)
		}
		rest = rest[n:]
	}
}

func (p *Plan) makespan() (end int64) {
	for _, t := range p.Transfers {
		end = max(end, t.End)
	}
	return end
}
