package collective

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
)

// maxTotalCost leaves room to add a few times within 64 bits.
const maxTotalCost = 1 << 60

// A problem is a valid list of tasks, with numbers in place of names.
type problem struct {
	total  int64   // of all costs
	cost   []int64 // by task
	actors lists   // by task
	after  lists   // by task, those that it follows
	before lists   // by task, those that follow it
	given  []int32 // the tasks as given, but with each put off until all that it follows

	// By task, the costliest chain of dependencies that ends with it, and that starts with it.
	head, tail []int64

	names []string // by actor
	load  []int64  // by actor
	tasks lists    // by actor
}

func newProblem(tasks []Task) (*problem, error) {
	p := &problem{cost: make([]int64, len(tasks))}
	ids, actors := make(map[string]int32, len(tasks)), map[string]int32{}
	for i, task := range tasks {
		if err := cmp.Or(claimID(ids, task.ID, i), checkCost(task.Cost, p.total)); err != nil {
			return nil, &TaskError{i, task.ID, err}
		}
		p.cost[i], p.total = task.Cost, p.total+task.Cost
	}
	var lastTask []int // by actor
	for i, task := range tasks {
		if len(task.Actors) == 0 {
			return nil, &TaskError{i, task.ID, hint.With(errors.New("it has no actors"), "list its sender, then its receivers")}
		}
		for _, name := range task.Actors {
			a, known := actors[name]
			if !known {
				a = int32(len(p.names))
				actors[name], p.names, p.load, lastTask = a, append(p.names, name), append(p.load, 0), append(lastTask, -1)
			}
			if lastTask[a] == i {
				return nil, &TaskError{i, task.ID, hint.With(fmt.Errorf("it lists the actor %q twice", name),
					"list each actor once, even a sender that also receives")}
			}
			lastTask[a], p.load[a] = i, p.load[a]+task.Cost
			p.actors.add(a)
		}
		for _, id := range task.After {
			other, known := ids[id]
			if !known {
				return nil, &TaskError{i, task.ID, hint.With(fmt.Errorf("it follows %q, but no task has that id", id),
					"correct the id, or add the task")}
			}
			p.after.add(other)
		}
		p.actors.end()
		p.after.end()
	}
	p.tasks, p.before = p.actors.transpose(len(p.names)), p.after.transpose(len(tasks))
	if p.given = p.feasible(ints.Indices(len(tasks))); len(p.given) < len(tasks) {
		return nil, p.cycleError(tasks)
	}
	p.head = p.chains()
	p.tail = p.mirrored().chains()
	return p, nil
}

// mirrored returns the problem with time running backwards. The reverse of an order for
// either is an order for the other, with the same makespan.
func (p *problem) mirrored() *problem {
	m := *p
	m.after, m.before, m.head, m.tail, m.given = p.before, p.after, p.tail, p.head, reversed(p.given)
	return &m
}

func (p *problem) chains() []int64 {
	chain := make([]int64, len(p.cost))
	for _, t := range p.given {
		for _, other := range p.after.of(t) {
			chain[t] = max(chain[t], chain[other])
		}
		chain[t] += p.cost[t]
	}
	return chain
}

func (p *problem) independent() bool { return len(p.after.values) == 0 }

func claimID(ids map[string]int32, id string, index int) error {
	if id == "" {
		return hint.With(errors.New("it has no id"), "give each task an id of its own")
	}
	if ids[id] = int32(index); len(ids) <= index {
		return hint.With(errors.New("an earlier task has the same id"), "give each task an id of its own")
	}
	return nil
}

func checkCost(cost, total int64) error {
	switch {
	case cost < 0:
		return hint.With(fmt.Errorf("its cost is negative: %d", cost), "give the time or the bytes that it takes, 0 or more")
	case cost > maxTotalCost-total:
		return hint.With(errors.New("with it the costs add up to more than 2^60"), "give the costs in a larger unit")
	}
	return nil
}

// feasible returns the tasks in the wished order, except that each is put off until all that it
// follows have come. It leaves out those that wait for a cycle.
func (p *problem) feasible(wish []int32) []int32 {
	if p.independent() {
		return wish
	}
	order, awaited := make([]int32, 0, len(wish)), make([]int32, len(wish))
	release := func(t int32) {
		// A task awaits its own turn as well as those that it follows.
		if awaited[t]++; int(awaited[t]) > len(p.after.of(t)) {
			order = append(order, t)
		}
	}
	done := 0
	for _, t := range wish {
		for release(t); done < len(order); done++ {
			for _, next := range p.before.of(order[done]) {
				release(next)
			}
		}
	}
	return order
}

// cycleError finds a cycle among the tasks that given lacks, each of which follows another.
func (p *problem) cycleError(tasks []Task) error {
	stuck := slices.Repeat([]bool{true}, len(tasks))
	for _, t := range p.given {
		stuck[t] = false
	}
	next := func(t int32) int32 {
		after := p.after.of(t)
		return after[slices.IndexFunc(after, func(other int32) bool { return stuck[other] })]
	}
	first, seen := int32(slices.Index(stuck, true)), make([]bool, len(tasks))
	for ; !seen[first]; first = next(first) {
		seen[first] = true
	}
	path := []string{fmt.Sprintf("%q", tasks[first].ID)}
	for t := next(first); t != first; t = next(t) {
		path = append(path, fmt.Sprintf("%q", tasks[t].ID))
	}
	if shown := 6; len(path) > shown+1 {
		path = append(path[:shown], fmt.Sprintf("%d more", len(path)-shown))
	}
	return &TaskError{int(first), tasks[first].ID, hint.With(
		fmt.Errorf("it is in a dependency cycle: %s after %s", strings.Join(path, " after "), path[0]),
		"remove one of these dependencies")}
}
