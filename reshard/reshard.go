package reshard

import "github.com/lockstep/lockstep/internal/ints"

// searchBudget is the number of transfers that may be ordered in trying bucket sizes.
const searchBudget = 60_000

// NewPlan plans how every shard in To gets its elements from the shards in From. It lists
// each part of each tensor, of which there may be 2²³. [NewStackedPlan] takes larger models.
func NewPlan(tensors []Tensor, opts Options) (*Plan, error) {
	stacked, err := planStacks(tensors, apart(len(tensors)), opts)
	if err != nil {
		return nil, err
	}
	for _, bucket := range stacked.Buckets {
		for i, part := range bucket.Parts {
			_, bucket.Parts[i].Box = stacked.Unstack(part)
		}
	}
	return &stacked.Plan, nil
}

// NewStackedPlan is like [NewPlan], but plans each stack of like tensors as one tensor. Its time
// and memory follow the kinds of tensor and not their number, above all if like tensors share the
// slices From and To.
func NewStackedPlan(tensors []Tensor, opts Options) (*StackedPlan, error) {
	return planStacks(tensors, stack(tensors), opts)
}

func planStacks(tensors []Tensor, stacks [][]int, opts Options) (*StackedPlan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	ranks, err := validate(tensors, stacks)
	if err != nil {
		return nil, err
	}
	kinds := make([]kind, len(stacks))
	for i, members := range stacks {
		kinds[i] = kind{tensors[members[0]], int64(len(members))}
	}
	if err := admit(kinds, opts.BucketSize); err != nil {
		return nil, err
	}
	routes := cut(kinds)
	summary := survey(routes, ranks, opts)
	plan, err := search(kinds, fold(routes, ranks), ranks, opts)
	if err != nil {
		return nil, err
	}
	summary.Tensors = len(tensors)
	plan.Summary = measure(plan, summary, ranks)
	return &StackedPlan{*plan, stacks}, nil
}

// search halves the bucket size for as long as that may help, and keeps the fastest plan.
// Small buckets fill a long chain sooner, but each pays the latency.
func search(kinds []kind, routes []*route, ranks int, opts Options) (*Plan, error) {
	size := int64(1)
	for _, r := range routes {
		size = max(size, min(r.bytes, opts.BucketSize))
	}
	var best *Plan
	for work := int64(0); ; {
		plan := chain(kinds, routes, size, ranks)
		if err := order(plan, ranks, opts); err != nil {
			return nil, err
		}
		if best == nil || plan.makespan() < best.makespan() {
			best = plan
		}
		work, size = work+int64(len(plan.Transfers)), (size+1)/2
		if size < 16 || opts.duration(size) < 2*opts.Latency.Nanoseconds() || work+countTransfers(routes, size) > searchBudget {
			return best, nil
		}
	}
}

// countTransfers counts copies too, and may be a little low where rows do not divide evenly.
func countTransfers(routes []*route, size int64) (n int64) {
	for _, r := range routes {
		n += ints.CeilDiv(r.bytes, size) * int64(len(r.receivers.ranks))
	}
	return n
}
