package collective_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/collective"
)

// ring hangs if each rank first broadcasts to its own group.
var ring = []collective.Task{
	{ID: "a", Actors: []string{"0", "1"}, Cost: 3},
	{ID: "b", Actors: []string{"1", "2"}, Cost: 2},
	{ID: "c", Actors: []string{"2", "3"}, Cost: 3},
	{ID: "d", Actors: []string{"3", "0"}, Cost: 2, After: []string{"a"}},
}

func ExampleNewPlan() {
	plan, err := collective.NewPlan(ring, collective.Options{})
	if err != nil {
		log.Fatal(err)
	}
	if err := collective.Check(ring, collective.Options{}, plan); err != nil {
		log.Fatal(err)
	}
	for _, t := range plan.Order {
		fmt.Println(ring[t].ID, "starts at", plan.Starts[t])
	}
	fmt.Println("makespan", plan.Summary.Makespan, "lower bound", plan.Summary.LowerBound)
	// Output:
	// a starts at 0
	// c starts at 0
	// d starts at 3
	// b starts at 3
	// makespan 5 lower bound 5
}

func ExampleRun() {
	plan, err := collective.NewPlan(ring, collective.Options{})
	if err != nil {
		log.Fatal(err)
	}
	err = collective.Run(context.Background(), ring, plan, func(_ context.Context, index int) error {
		if ring[index].ID == "b" {
			return errors.New("connection refused")
		}
		return nil
	})
	fmt.Println(err)
	// Output: task "b": connection refused
}
