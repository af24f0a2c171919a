package pack

import "errors"

// divideGain is the time, in thousandths, that dividing groups further must save. Each division
// repeats a prefix, and the cost model is no finer than this.
const divideGain = 10

// NewStep plans all samples as a single step, as RL training needs for each set of rollouts.
// Each rank gets as few batches as will do, and the plan's Accum says how many; give that to
// [Check]. Where the budget allows each rank one padded batch, the costliest is as cheap as it
// can be, unless groups differ in size. The options must leave Accum and DropLast alone.
//
// With [Options.Sizes], each rank gets the number of batches that makes the slowest rank quickest.
// With Sizes or [Options.Prefixes], the summary has the step's Time and a lower bound on it.
func NewStep(lengths []int32, opts Options) (*Plan, error) {
	if opts.Accum != 0 || opts.DropLast {
		return nil, errors.New("a single step chooses its own number of batches, and drops no sample")
	}
	if opts.Common != nil {
		return nil, errors.New("a single step takes Prefixes in place of Common")
	}
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	if opts.timed() && !opts.ContextParallel {
		return planTimedStep(lengths, opts)
	}
	opts, err := opts.withinGroups(lengths)
	if err != nil {
		return nil, err
	}
	step, err := newStep(lengths, opts, 0)
	if err == nil && opts.DivideGroups && opts.grouped() && !opts.ContextParallel {
		step, err = divideForBalance(lengths, opts, step)
	}
	return step.Plan, err
}

func newStep(lengths []int32, opts Options, extraRuns int) (rankedPlan, error) {
	for {
		plan, err := newPlan(lengths, opts, extraRuns)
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

// divideForBalance plans a step again with more and more runs, and returns the quickest plan.
// Runs only add work, so it stops once that work, shared perfectly, would gain nothing.
func divideForBalance(lengths []int32, opts Options, best rankedPlan) (rankedPlan, error) {
	const runsPerRank = 4 // beyond which a finer division balances no better
	last, items := best, best.items
	for extra := 0; extra < runsPerRank*opts.Ranks && last.items < last.Summary.Samples; {
		goal := best.time - perMille(best.time, divideGain)
		if len(best.Filler) == 0 && last.cost/int64(opts.Ranks) >= goal {
			break
		}
		// Take longer strides as the runs grow many, but never pass over as many runs for each rank.
		extra += min(1+extra/8, opts.Ranks-(items+extra)%opts.Ranks)
		var err error
		if last, err = newStep(lengths, opts, extra); err != nil {
			return last, err
		}
		if last.time < goal || last.time <= best.time && len(last.Filler) < len(best.Filler) {
			best = last
		}
	}
	return best, nil
}
