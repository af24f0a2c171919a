package reshard_test

import (
	"fmt"
	"log"

	"github.com/lockstep/lockstep/reshard"
)

// Two trainers have half the rows each. Two replicas need the left half of the columns.
func ExampleNewPlan() {
	shard := func(start, size []int64, ranks ...int) reshard.Shard {
		return reshard.Shard{Box: reshard.Box{Start: start, Size: size}, Ranks: ranks}
	}
	tensors := []reshard.Tensor{{
		Name: "w", Shape: []int64{8, 6}, ElementSize: 2,
		From: []reshard.Shard{shard([]int64{0, 0}, []int64{4, 6}, 0), shard([]int64{4, 0}, []int64{4, 6}, 1)},
		To:   []reshard.Shard{shard([]int64{0, 0}, []int64{8, 3}, 2, 3)},
	}}
	plan, err := reshard.NewPlan(tensors, reshard.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for _, t := range plan.Transfers {
		fmt.Printf("step %d: %d to %d, %v\n", t.Step, t.From, t.To, plan.Buckets[t.Bucket].Parts[0].Box)
	}
	// Output:
	// step 0: 0 to 2, [0:4, 0:3]
	// step 1: 1 to 2, [4:8, 0:3]
	// step 1: 2 to 3, [0:4, 0:3]
	// step 2: 2 to 3, [4:8, 0:3]
}

// Three experts have the same shards, so one part stands for all of them.
func ExampleNewStackedPlan() {
	whole := reshard.Box{Start: []int64{0, 0}, Size: []int64{8, 6}}
	from, to := []reshard.Shard{{Box: whole, Ranks: []int{0}}}, []reshard.Shard{{Box: whole, Ranks: []int{1}}}
	var tensors []reshard.Tensor
	for expert := range 3 {
		tensors = append(tensors, reshard.Tensor{Name: fmt.Sprint("expert ", expert), Shape: whole.Size, ElementSize: 2, From: from, To: to})
	}
	plan, err := reshard.NewStackedPlan(tensors, reshard.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for _, part := range plan.Buckets[0].Parts {
		fmt.Println(plan.Unstack(part))
	}
	// Output: [0 1 2] [0:8, 0:6]
}
