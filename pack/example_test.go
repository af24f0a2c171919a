package pack_test

import (
	"fmt"
	"log"

	"github.com/lockstep/lockstep/pack"
)

func ExampleNewPlan() {
	lengths := []int32{700, 300, 500, 500, 900, 100, 600, 400}
	plan, err := pack.NewPlan(lengths, pack.Options{MaxTokens: 1000, Ranks: 2, Order: pack.OrderGiven})
	if err != nil {
		log.Fatal(err)
	}
	for step := range plan.Summary.Steps {
		fmt.Println("step", step, "rows", plan.Batch(step, 0, 0), plan.Batch(step, 0, 1))
	}
	fmt.Printf("%.0f%% full\n", 100*plan.Summary.Fill)
	// Output:
	// step 0 rows [0 1] [2 3]
	// step 1 rows [4 5] [6 7]
	// 100% full
}
