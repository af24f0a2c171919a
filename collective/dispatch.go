package collective

import (
	"slices"

	"github.com/lockstep/lockstep/internal/heap"
)

// A dispatcher simulates the run, and starts a task whenever one can start. The actor with the
// most load left chooses first, since any wait of its adds to the makespan. It chooses the task
// whose other actors have the most load left.
type dispatcher struct {
	*problem
	lanes *lanes
	work  *budget

	now      int64
	order    []int32
	running  heap.Heap // tasks by their end
	choosing heap.Heap // actors that may be able to start a task, by descending load left

	urgency []int64     // by task
	awaited []int32     // by task, how many that it follows have not ended
	ready   []heap.Heap // by lane, tasks by descending urgency
	free    []int64     // by actor, from when
	left    []int64     // by actor, the load not yet started
}

func newDispatcher(p *problem, l *lanes, work *budget) *dispatcher {
	return &dispatcher{
		problem: p, lanes: l, work: work,
		urgency: slices.Clone(p.tail), awaited: make([]int32, len(p.cost)), ready: make([]heap.Heap, len(l.actors.ends)),
		free: make([]int64, len(p.names)), left: make([]int64, len(p.names)),
	}
}

// dispatch keeps what a schedule starts before the cut, and plans all other tasks afresh.
func (d *dispatcher) dispatch(from schedule, cut int64) schedule {
	d.resume(from, cut)
	for {
		for len(d.running) > 0 && d.running.Key() <= d.now {
			d.finish(int32(d.running.Pop()))
		}
		for len(d.choosing) > 0 {
			d.choose(int32(d.choosing.Pop()))
		}
		if len(d.running) == 0 {
			return d.timed(d.order)
		}
		d.now = d.running.Key()
	}
}

func (d *dispatcher) resume(from schedule, cut int64) {
	d.now, d.order = cut, make([]int32, 0, len(d.cost))
	d.work.spend(4 * len(d.actors.values))
	clear(d.free)
	clear(d.awaited)
	copy(d.left, d.load)
	for _, t := range from.order {
		if from.starts[t] < cut {
			d.book(t, from.starts[t])
			if end := from.starts[t] + d.cost[t]; end > cut {
				d.running.PushOrdered(end, t)
			}
			continue
		}
		for _, other := range d.after.of(t) {
			if from.starts[other] >= cut || from.starts[other]+d.cost[other] > cut {
				d.awaited[t]++
			}
		}
		if d.awaited[t] == 0 {
			d.release(t)
		}
	}
	for a := range int32(len(d.names)) {
		d.wake(a)
	}
}

func (d *dispatcher) book(t int32, start int64) {
	for _, a := range d.actors.of(t) {
		d.free[a], d.left[a] = start+d.cost[t], d.left[a]-d.cost[t]
	}
	d.order = append(d.order, t)
}

func (d *dispatcher) release(t int32) { d.ready[d.lanes.of[t]].PushOrdered(-d.urgency[t], t) }

func (d *dispatcher) wake(actor int32) {
	if d.free[actor] <= d.now {
		d.choosing.PushOrdered(-d.left[actor], actor)
	}
}

func (d *dispatcher) finish(t int32) {
	for _, a := range d.actors.of(t) {
		d.wake(a)
	}
	for _, next := range d.before.of(t) {
		if d.awaited[next]--; d.awaited[next] == 0 {
			d.release(next)
			d.wake(d.actors.of(next)[0])
		}
	}
}

func (d *dispatcher) choose(actor int32) {
	if d.work.spend(stepsToSort); d.free[actor] > d.now {
		return
	}
	best, bestScore := int32(-1), int64(0)
	d.work.spend(len(d.lanes.byActor.of(actor)))
lanes:
	for _, lane := range d.lanes.byActor.of(actor) {
		if len(d.ready[lane]) == 0 {
			continue
		}
		var score int64
		for _, a := range d.lanes.actors.of(lane) {
			if d.free[a] > d.now {
				continue lanes
			}
			score += d.left[a]
		}
		if score -= d.ready[lane].Key(); best < 0 || score > bestScore {
			best, bestScore = lane, score
		}
	}
	if best >= 0 {
		t := int32(d.ready[best].Pop())
		d.book(t, d.now)
		d.running.PushOrdered(d.now+d.cost[t], t)
		d.wake(actor) // in case the task costs nothing
	}
}
