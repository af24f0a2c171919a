package reshard

import (
	"fmt"
	"slices"
)

// CheckStacked is [Check] for a stacked plan. It verifies that each tensor is in one stack, with
// only its like. What it then proves of a stack holds for each tensor in it.
func CheckStacked(tensors []Tensor, opts Options, plan *StackedPlan) error {
	if err := checkStacks(tensors, plan.Stacks); err != nil {
		return fmt.Errorf("invalid plan: %w", err)
	}
	ranks, err := validate(tensors, plan.Stacks)
	if err != nil {
		return err
	}
	stacked := make([]Tensor, len(plan.Stacks))
	for i, members := range plan.Stacks {
		t, n := tensors[members[0]], int64(len(members))
		stacked[i] = Tensor{t.Name, append([]int64{n}, t.Shape...), t.ElementSize, throughStack(t.From, n), throughStack(t.To, n)}
	}
	return check(stacked, ranks, opts, &plan.Plan)
}

func checkStacks(tensors []Tensor, stacks [][]int) error {
	seen := make([]bool, len(tensors))
	for n, members := range stacks {
		if len(members) == 0 {
			return fmt.Errorf("stack %d is empty", n)
		}
		for _, i := range members {
			if i < 0 || i >= len(tensors) || seen[i] {
				return fmt.Errorf("stack %d has no tensor %d, or has it again", n, i)
			}
			t, first := tensors[i], tensors[members[0]]
			if t.ElementSize != first.ElementSize || !slices.Equal(t.Shape, first.Shape) || !sameShards(t.From, first.From) || !sameShards(t.To, first.To) {
				return fmt.Errorf("%q is stacked with %q, which it is not like", t.Name, first.Name)
			}
			seen[i] = true
		}
	}
	if i := slices.Index(seen, false); i >= 0 {
		return fmt.Errorf("%q is in no stack", tensors[i].Name)
	}
	return nil
}

func sameShards(a, b []Shard) bool {
	shared := len(a) == len(b) && len(a) > 0 && &a[0] == &b[0]
	return shared || slices.EqualFunc(a, b, func(a, b Shard) bool {
		return slices.Equal(a.Start, b.Start) && slices.Equal(a.Size, b.Size) && slices.Equal(a.Ranks, b.Ranks)
	})
}

// throughStack extends each shard through a stack of n tensors.
func throughStack(shards []Shard, n int64) []Shard {
	extended := make([]Shard, len(shards))
	for i, s := range shards {
		extended[i] = Shard{Box{append([]int64{0}, s.Start...), append([]int64{n}, s.Size...)}, s.Ranks}
	}
	return extended
}
