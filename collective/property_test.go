package collective_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/collective"
)

// TestMain fixes rapid's seed. Pass -rapid.seed=0 to explore with a random one.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	m.Run()
}

// someTasks draws up to so many tasks, in an order that need not respect their dependencies.
func someTasks(most int) *rapid.Generator[[]collective.Task] {
	return rapid.Custom(func(t *rapid.T) []collective.Task {
		actor := rapid.Map(rapid.IntRange(0, rapid.IntRange(0, 7).Draw(t, "actors")), strconv.Itoa)
		cost := rapid.Int64Range(0, rapid.SampledFrom([]int64{1, 20, 1 << 50}).Draw(t, "costliest"))
		dependencies := rapid.IntRange(0, 2).Draw(t, "dependencies")
		tasks := make([]collective.Task, rapid.IntRange(0, most).Draw(t, "tasks"))
		for i := range tasks {
			actors := slices.Compact(slices.Sorted(slices.Values(rapid.SliceOfN(actor, 1, 3).Draw(t, "holds"))))
			tasks[i] = collective.Task{ID: fmt.Sprint("t", i), Actors: actors, Cost: cost.Draw(t, "cost")}
			for range rapid.IntRange(0, min(i, dependencies)).Draw(t, "follows") {
				tasks[i].After = append(tasks[i].After, rapid.SampledFrom(tasks[:i]).Draw(t, "after").ID)
			}
		}
		return rapid.Permutation(tasks).Draw(t, "order")
	})
}

func checkedPlan(t interface{ Fatal(...any) }, tasks []collective.Task, opts collective.Options) *collective.Plan {
	plan, err := collective.NewPlan(tasks, opts)
	if err == nil {
		err = collective.Check(tasks, opts, plan)
	}
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestPlansPassTheCheckerOnAnyNumberOfThreads(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	rapid.Check(t, func(t *rapid.T) {
		tasks := someTasks(150).Draw(t, "tasks")
		opts := collective.Options{Effort: rapid.IntRange(1, 2).Draw(t, "effort"), Waves: rapid.Bool().Draw(t, "waves")}
		runtime.GOMAXPROCS(1)
		plan := checkedPlan(t, tasks, opts)
		runtime.GOMAXPROCS(4)
		if again := checkedPlan(t, tasks, opts); !reflect.DeepEqual(plan, again) {
			t.Fatalf("two plans differ:\n%v\n%v", plan, again)
		}
	})
}

// shortest tries every order.
func shortest(tasks []collective.Task, ends, free map[string]int64) int64 {
	best := int64(-1)
	for _, task := range tasks {
		_, done := ends[task.ID]
		start := int64(0)
		for _, id := range task.After {
			end, ended := ends[id]
			start, done = max(start, end), done || !ended
		}
		if done {
			continue
		}
		for _, actor := range task.Actors {
			start = max(start, free[actor])
		}
		later := maps.Clone(free)
		for _, actor := range task.Actors {
			later[actor] = start + task.Cost
		}
		ends[task.ID] = start + task.Cost
		if makespan := max(start+task.Cost, shortest(tasks, ends, later)); best < 0 || makespan < best {
			best = makespan
		}
		delete(ends, task.ID)
	}
	return max(best, 0)
}

func TestSmallPlansAreProvenShortestAndBoundsHold(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tasks := someTasks(6).Draw(t, "tasks")
		want := shortest(tasks, map[string]int64{}, map[string]int64{})
		if s := checkedPlan(t, tasks, collective.Options{Effort: 2}).Summary; s.Makespan != want || s.LowerBound != want {
			t.Fatalf("makespan %d and lower bound %d, want %d", s.Makespan, s.LowerBound, want)
		}
		if s := checkedPlan(t, tasks, collective.Options{Effort: 1}).Summary; s.LowerBound > want {
			t.Fatalf("without search the lower bound is %d, but %d is possible", s.LowerBound, want)
		}
	})
}

// greedyWaves fills one wave after another with every task that still fits, and returns their time.
func greedyWaves(tasks []collective.Task) (makespan int64) {
	for tasks = slices.Clone(tasks); len(tasks) > 0; {
		var taken []string
		var longest int64
		tasks = slices.DeleteFunc(tasks, func(task collective.Task) bool {
			if slices.ContainsFunc(task.Actors, func(actor string) bool { return slices.Contains(taken, actor) }) {
				return false
			}
			taken, longest = append(taken, task.Actors...), max(longest, task.Cost)
			return true
		})
		makespan += longest
	}
	return makespan
}

func TestWavesAreNeverWorseThanGreedyWaves(t *testing.T) {
	for seed := range uint64(20) {
		tasks := broadcasts(seed, 30*int(seed), 3, 5, 3) // past 64 waves, where firstFit turns a page
		s := checkedPlan(t, tasks, collective.Options{Effort: 2, Waves: true}).Summary
		if want := greedyWaves(tasks); s.Baseline != want || s.Makespan > want {
			t.Errorf("seed %d: makespan %d and baseline %d, but greedy waves take %d", seed, s.Makespan, s.Baseline, want)
		}
	}
}

// broadcasts returns tasks from a random sender to at most fanOut random receivers.
func broadcasts(seed uint64, count, senders, receivers, fanOut int) []collective.Task {
	rng, tasks := rand.New(rand.NewPCG(seed, 0)), make([]collective.Task, count)
	for i := range tasks {
		tasks[i] = collective.Task{ID: strconv.Itoa(i), Actors: []string{fmt.Sprint("s", rng.IntN(senders))}, Cost: 1 + rng.Int64N(1000)}
		for _, r := range rng.Perm(receivers)[:1+rng.IntN(fanOut)] {
			tasks[i].Actors = append(tasks[i].Actors, fmt.Sprint("r", r))
		}
	}
	return tasks
}
