package offload_test

import (
	"fmt"
	"log"

	"github.com/lockstep/lockstep/offload"
)

func ExampleNewPlan() {
	trace := offload.Trace{
		Tensors: map[string]int64{"a": 40, "b": 30, "c": 30},
		Steps:   [][]string{{"a"}, {"b"}, {"c"}},
	}
	plan, err := offload.NewPlan(trace, offload.Options{Budget: 70})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("resident", plan.Resident)
	for _, step := range plan.Steps {
		fmt.Println("evict", step.Evict, "load", step.Load)
	}
	// Output:
	// resident [{a 0} {c 40}]
	// evict [c] load []
	// evict [] load [{{b 40} 1}]
	// evict [b] load [{{c 40} 2}]
}
