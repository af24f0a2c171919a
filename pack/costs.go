package pack

import "slices"

// Costs returns the modelled cost of each batch of a plan, and of each batch of the packing that
// [Summary.GainOverUnbalanced] compares it with, padding included. Both run by step, then micro-batch,
// then rank; the unbalanced packing's last step may be short. The plan must be that of these lengths and options.
func Costs(lengths []int32, opts Options, plan *Plan) (planned, unbalanced []int64, err error) {
	if err := opts.Validate(); err != nil {
		return nil, nil, err
	}
	opts = opts.withDefaults()
	items, err := takeCensus(lengths, &opts)
	if err != nil {
		return nil, nil, err
	}

	planned = make([]int64, len(plan.Offsets)-1)
	for b := range planned {
		planned[b] = opts.batchLoad(plan.Lengths[plan.Offsets[b]:plan.Offsets[b+1]]).cost
	}

	var rng random
	for _, p := range items.unbalanced() {
		unbalanced = append(unbalanced, slices.Repeat([]int64{p.cost}, p.copies)...)
	}
	shuffle(&rng, unbalanced)
	return planned, unbalanced, nil
}
