package collective_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/collective"
)

// These tests run on synctest's clock, which also fails them if a goroutine is left behind.

// If each task takes its cost, it must start just when the checked plan says: sooner would put two
// on one actor or break a dependency, and later would be a needless wait.
func TestRunStartsEachTaskAtItsPlannedTime(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		tasks := someTasks(40).Draw(rt, "tasks")
		plan := checkedPlan(rt, tasks, collective.Options{Effort: 1, Waves: rapid.Bool().Draw(rt, "waves")})
		starts := slices.Repeat([]int64{-1}, len(tasks))
		var err error
		synctest.Test(t, func(t *testing.T) {
			begin := time.Now()
			err = collective.Run(t.Context(), tasks, plan, func(_ context.Context, i int) error {
				starts[i] += 1 + int64(time.Since(begin))
				time.Sleep(time.Duration(tasks[i].Cost))
				return nil
			})
		})
		if err != nil || !slices.Equal(starts, plan.Starts) {
			rt.Fatalf("started at %v with error %v, want %v", starts, err, plan.Starts)
		}
	})
}

func TestRunStopsAndWaits(t *testing.T) {
	errBroken := errors.New("broken")
	tasks := parse("bad 0 1; next 0 1 bad; slow 1 1; later 1 1 slow")
	plan := checkedPlan(t, tasks, collective.Options{})
	for want, misbehave := range map[string]func(cancel func()) error{
		`task "bad": broken`:               func(func()) error { return errBroken },
		`task "bad": panic: broken`:        func(func()) error { panic(errBroken) },
		`task "bad": its goroutine exited`: func(func()) error { runtime.Goexit(); return nil },
		"context canceled":                 func(cancel func()) error { cancel(); return nil }, //nolint:unparam // The task itself succeeds.
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var slowEnded atomic.Bool
			err := collective.Run(ctx, tasks, plan, func(ctx context.Context, i int) error {
				switch tasks[i].ID {
				case "bad":
					time.Sleep(time.Second)
					return misbehave(cancel)
				case "slow":
					<-ctx.Done()
					time.Sleep(time.Hour)
					slowEnded.Store(true)
					return errors.New("a second error")
				}
				t.Errorf("%s: %s ran", want, tasks[i].ID)
				return nil
			})
			if err == nil || !strings.HasPrefix(err.Error(), want) || !slowEnded.Load() {
				t.Errorf("got %v, want %s; the running task had ended: %v", err, want, slowEnded.Load())
			}
			if want == `task "bad": broken` && !errors.Is(err, errBroken) {
				t.Errorf("%v does not wrap its cause", err)
			}
		})
	}
}

func TestRunStartsNothingWithAStalePlanOrADoneContext(t *testing.T) {
	tasks := parse("a 0 1; b 0 1")
	plan := checkedPlan(t, tasks, collective.Options{})
	never := func(context.Context, int) error { t.Error("a task ran"); return nil }
	if err := collective.Run(t.Context(), tasks[:1], plan, never); err == nil {
		t.Error("it took the plan of other tasks")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := collective.Run(ctx, tasks, plan, never); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
