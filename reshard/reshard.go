package reshard

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
)

// searchBudget is the number of transfers that may be ordered in trying bucket sizes.
const searchBudget = 60_000

// NewPlan plans how every shard in To gets its elements from the shards in From.
func NewPlan(tensors []Tensor, opts Options) (*Plan, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	ranks, err := validate(tensors)
	if err != nil {
		return nil, err
	}
	routes, err := cut(tensors)
	if err != nil {
		return nil, err
	}
	summary := survey(routes, ranks, opts)
	plan, err := search(tensors, fold(routes, ranks), ranks, opts)
	if err != nil {
		return nil, err
	}
	summary.Tensors = len(tensors)
	plan.Summary = measure(plan, summary, ranks)
	return plan, nil
}

// search halves the bucket size for as long as that may help, and keeps the fastest plan.
// Small buckets fill a long chain sooner, but each pays the latency.
func search(tensors []Tensor, routes []*route, ranks int, opts Options) (*Plan, error) {
	size := int64(1)
	for _, r := range routes {
		size = max(size, min(r.bytes, opts.BucketSize))
	}
	if n := countTransfers(routes, size); n > maxTransfers {
		return nil, hint.With(fmt.Errorf("the plan needs %d transfers, and the limit is %d", n, maxTransfers), "raise {BucketSize}")
	}
	var best *Plan
	for work := int64(0); ; {
		plan := chain(tensors, routes, size, ranks)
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
