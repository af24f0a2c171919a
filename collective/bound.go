package collective

import (
	"slices"

	"github.com/lockstep/lockstep/internal/heap"
)

// lowerBound returns a time before which no plan can end.
func (p *problem) lowerBound() int64 {
	bound := max(slices.Max(p.load), p.crowdingBound())
	if !p.independent() {
		for a := range int32(len(p.names)) {
			bound = max(bound, p.preemptiveBound(a))
		}
	}
	return bound
}

// crowdingBound counts how many tasks can run at once: five actors make only two pairs.
func (p *problem) crowdingBound() int64 {
	narrowest := len(p.names)
	for t := range int32(len(p.cost)) {
		narrowest = min(narrowest, len(p.actors.of(t)))
	}
	atOnce := int64(len(p.names) / narrowest)
	return (p.total + atOnce - 1) / atOnce
}

// preemptiveBound is the makespan if only this actor were scarce, and could interrupt a task.
// Jackson's rule solves that exactly: always run the ready task with the longest chain after it.
func (p *problem) preemptiveBound(actor int32) (bound int64) {
	release := func(t int32) int64 { return p.head[t] - p.cost[t] }
	tasks := sortedBy(p.tasks.of(actor), release)
	left := make([]int64, len(tasks))
	var (
		ready heap.Heap
		now   int64
	)
	workUntil := func(limit int64) {
		for len(ready) > 0 && now+left[ready.Value()] <= limit {
			key, done := ready.Key(), ready.Pop()
			now += left[done]
			bound = max(bound, now-key)
		}
		if len(ready) > 0 {
			left[ready.Value()] -= limit - now
		}
		now = limit
	}
	for i, t := range tasks {
		workUntil(release(t))
		left[i] = p.cost[t]
		ready.PushOrdered(p.cost[t]-p.tail[t], int32(i))
	}
	workUntil(now + p.load[actor])
	return bound
}
