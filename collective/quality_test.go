package collective_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/defaults"
)

// allToAll returns a task from each sender to each receiver, which is an open shop.
func allToAll(senders, receivers int) (tasks []collective.Task) {
	rng := rand.New(rand.NewPCG(1, 0))
	for s := range senders {
		for r := range receivers {
			actors := []string{fmt.Sprint("s", s), fmt.Sprint("r", r)}
			tasks = append(tasks, collective.Task{ID: fmt.Sprint(actors), Actors: actors, Cost: 1 + rng.Int64N(99)})
		}
	}
	return tasks
}

// relays sends buckets from senders to the first of several replicas, which pass them along.
func relays(buckets, senders, shards, replicas int) (tasks []collective.Task) {
	rng := rand.New(rand.NewPCG(1, 0))
	for bucket := range buckets {
		from, cost, after := fmt.Sprint("s", rng.IntN(senders)), 500+rng.Int64N(500), []string(nil)
		for replica := range replicas {
			rank, id := fmt.Sprint(replica, ".", bucket%shards), fmt.Sprint(bucket, ">", replica)
			tasks = append(tasks, collective.Task{ID: id, Actors: []string{from, rank + " in"}, Cost: cost, After: after})
			from, after = rank+" out", []string{id}
		}
	}
	return tasks
}

func TestMakespansAreNearTheBound(t *testing.T) {
	for _, c := range []struct {
		name   string
		tasks  []collective.Task
		effort int
		within float64
	}{
		{"small all-to-all", allToAll(8, 8), 4, 1},
		{"all-to-all", allToAll(32, 32), 3, 1.02},
		{"pairs", broadcasts(1, 5000, 16, 32, 1), 1, 1.005},
		{"broadcasts", broadcasts(1, 3000, 16, 32, 4), 1, 1.08},
		{"relays", relays(800, 16, 4, 8), 1, 1.05},
	} {
		s := checkedPlan(t, c.tasks, collective.Options{Effort: c.effort}).Summary
		if ratio := float64(s.Makespan) / float64(s.LowerBound); ratio > c.within {
			t.Errorf("%s: the makespan is %.4f times the bound, want at most %v", c.name, ratio, c.within)
		}
	}
}

func TestEqualShardsMeetTheBoundInAnyOrder(t *testing.T) {
	for _, shape := range [][2]int{{6, 6}, {12, 5}, {3, 7}} {
		var tasks []collective.Task
		for tensor, size := range []int64{900, 70, 70, 70, 1} {
			for _, task := range allToAll(shape[0], shape[1]) {
				tasks = append(tasks, collective.Task{ID: fmt.Sprint(tensor, task.ID), Actors: task.Actors, Cost: size})
			}
		}
		rand.New(rand.NewPCG(1, 0)).Shuffle(len(tasks), func(i, j int) { tasks[i], tasks[j] = tasks[j], tasks[i] })
		if s := checkedPlan(t, tasks, collective.Options{Effort: 1, Waves: true}).Summary; s.Makespan != s.LowerBound {
			t.Errorf("%v: makespan %d, bound %d", shape, s.Makespan, s.LowerBound)
		}
	}
}

func TestEffortShortensPlans(t *testing.T) {
	for waves, tasks := range map[bool][]collective.Task{false: broadcasts(1, 150, 8, 8, 3), true: allToAll(6, 6)} {
		least := checkedPlan(t, tasks, collective.Options{Effort: 1, Waves: waves}).Summary.Makespan
		if more := checkedPlan(t, tasks, collective.Options{Effort: 3, Waves: waves}).Summary.Makespan; more >= least {
			t.Errorf("waves %v: effort 3 gives %d and effort 1 gives %d", waves, more, least)
		}
	}
}

func BenchmarkNewPlan(b *testing.B) {
	for _, c := range []struct {
		name   string
		tasks  func() []collective.Task
		effort int
	}{
		{"relays", func() []collective.Task { return relays(20000, 64, 8, 16) }, defaults.MinEffort},
		{"all-to-all", func() []collective.Task { return allToAll(316, 316) }, 0},
		{"fan-out", func() []collective.Task { return allToAll(16, 4096) }, 0},
		{"one sender", func() []collective.Task { return allToAll(1, 100000) }, 0},
		{"broadcasts", func() []collective.Task { return broadcasts(1, 100000, 64, 128, 8) }, 0},
	} {
		b.Run(c.name, func(b *testing.B) {
			tasks := c.tasks()
			for b.Loop() {
				plan, err := collective.NewPlan(tasks, collective.Options{Effort: c.effort})
				if err != nil {
					b.Fatal(err)
				}
				b.ReportMetric(float64(plan.Summary.Makespan)/float64(plan.Summary.LowerBound), "makespan/bound")
			}
		})
	}
}
