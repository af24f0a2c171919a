package collective

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
)

// Run calls do with the index of each task, as soon as the task's actors have finished their
// earlier tasks in the plan and all that it follows have ended. Calls run concurrently, but never
// two on one actor. In a plan with waves, each wave also waits for the one before.
//
// The first call that fails or panics gives a [*TaskError]. From then on, or once ctx is done, no
// task starts and the context of the running calls is cancelled. Run returns only when they have.
func Run(ctx context.Context, tasks []Task, plan *Plan, do func(ctx context.Context, index int) error) error {
	p, err := newProblem(tasks)
	if err != nil {
		return err
	}
	if err := Check(tasks, Options{Waves: len(plan.Waves) > 0}, plan); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	r := runner{tasks: tasks, do: do, cancel: cancel, ended: make(chan int32)}
	r.link(p, plan.Order)
	stages := plan.Waves
	if len(stages) == 0 {
		stages = [][]int{plan.Order}
	}
	for _, stage := range stages {
		if !r.runStage(ctx, stage) {
			return context.Cause(ctx)
		}
	}
	return nil
}

type runner struct {
	tasks  []Task
	do     func(context.Context, int) error
	cancel context.CancelCauseFunc
	ended  chan int32 // each task that succeeds, and failed for each other

	next    lists   // by task, those that wait for it
	awaited []int32 // by task, how many things it still waits for
}

const failed = -1

// link makes each task wait for those that it follows, for the one before it on each of its
// actors, and for its stage to begin.
func (r *runner) link(p *problem, order []int) {
	waits, last := make([][]int32, len(order)), make(map[int32]int32, len(p.names))
	for _, t := range order {
		for _, a := range p.actors.of(int32(t)) {
			if previous, ok := last[a]; ok {
				waits[t] = append(waits[t], previous)
			}
			last[a] = int32(t)
		}
		waits[t] = append(waits[t], p.after.of(int32(t))...)
	}
	var flat lists
	for _, others := range waits {
		flat.values, r.awaited = append(flat.values, others...), append(r.awaited, int32(len(others))+1)
		flat.end()
	}
	r.next = flat.transpose(len(order))
}

// runStage reports whether all the stage's tasks ran and succeeded.
func (r *runner) runStage(ctx context.Context, stage []int) bool {
	running, succeeded := 0, 0
	release := func(t int32) {
		if r.awaited[t]--; r.awaited[t] == 0 && ctx.Err() == nil {
			running++
			go r.call(ctx, t)
		}
	}
	for _, t := range stage {
		release(int32(t))
	}
	for ; running > 0; running-- {
		if t := <-r.ended; t != failed {
			succeeded++
			for _, next := range r.next.of(t) {
				release(next)
			}
		}
	}
	return succeeded == len(stage)
}

func (r *runner) call(ctx context.Context, t int32) {
	err := errors.New("its goroutine exited") // unless do returns or panics
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v\n\n%s", value, debug.Stack())
		}
		if err != nil {
			r.cancel(&TaskError{int(t), r.tasks[t].ID, err})
			t = failed
		}
		r.ended <- t
	}()
	err = r.do(ctx, int(t))
}
