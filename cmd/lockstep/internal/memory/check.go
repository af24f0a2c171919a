package memory

import "fmt"

// Check verifies that a plan's ranges ascend, that each fits in the budget, and that none recomputes
// a layer that it could keep. It shares the bound with the planner, and none of the searches.
func Check(profile Profile, opts Options, plan Plan) error {
	b := newBound(profile)
	before := Range{Slowdown: thousand}
	for i, r := range plan.Ranges {
		batch := opts.worstBatch(r.Tokens)
		switch {
		case r.Tokens <= before.Tokens || r.Recomputed < before.Recomputed || r.Slowdown < before.Slowdown:
			return fmt.Errorf("range %d does not ascend", i)
		case r.Recomputed > profile.Recomputable:
			return fmt.Errorf("range %d recomputes %d of %d layers", i, r.Recomputed, profile.Recomputable)
		case b.peak(batch, r.Recomputed) > opts.Budget:
			return fmt.Errorf("range %d exceeds the budget", i)
		case r.Recomputed > 0 && b.peak(batch, r.Recomputed-1) <= opts.Budget:
			return fmt.Errorf("range %d recomputes a layer that it could keep", i)
		}
		before = r
	}
	if before.Tokens < mostTokens && b.peak(opts.worstBatch(before.Tokens+1), profile.Recomputable) <= opts.Budget {
		return fmt.Errorf("a batch of more than %d tokens would fit", before.Tokens)
	}
	return nil
}
