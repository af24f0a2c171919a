package pack

import "errors"

// NewStep plans all samples as a single step, as RL training needs for each set of rollouts.
// Each rank gets as few batches as will do, and the plan's Accum says how many; give that to
// [Check]. Where the budget allows each rank one padded batch, the costliest is as cheap as it
// can be, unless groups differ in size. The options must leave Accum and DropLast alone.
func NewStep(lengths []int32, opts Options) (*Plan, error) {
	if opts.Accum != 0 || opts.DropLast {
		return nil, errors.New("a single step chooses its own number of batches, and drops no sample")
	}
	for {
		plan, err := NewPlan(lengths, opts)
		if err != nil || plan.Summary.Steps == 1 {
			return plan, err
		}
		if plan.Accum == 1 {
			opts.Accum = plan.Summary.Steps
		} else {
			opts.Accum++ // the search did not find its first packing again
		}
	}
}
