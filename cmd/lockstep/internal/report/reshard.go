package report

import (
	"github.com/lockstep/lockstep/reshard"
)

// Reshard summarizes a resharding plan.
func Reshard(plan *reshard.Plan, opts reshard.Options) Summary {
	var s Summary
	p := plan.Summary
	s.add("tensors", "%s with %s, from %s to %s", number(p.Tensors), traffic(p.Bytes), count(p.Senders, "rank"), number(p.Receivers))
	if p.Transfers == 0 {
		s.add("transfers", "none: every receiver holds its shards already")
		return s
	}
	s.add("transfers", "%s of at most %s in %s, with no new process groups", number(p.Transfers), traffic(p.LargestBucket), count(p.Steps, "step"))
	s.add("busiest", "%s through rank %d (lower bound %s, full broadcast %s)",
		traffic(p.BusiestBytes), p.BusiestRank, traffic(p.MinBusiestBytes), traffic(p.Bytes))
	s.add("time", "%s modelled, %.2fx the lower bound of %s (full broadcast %s)",
		nanoseconds(p.Makespan), float64(p.Makespan)/float64(p.LowerBound), nanoseconds(p.LowerBound), nanoseconds(p.Broadcast))
	s.add("network", "%s/s into and out of each rank, and %s a transfer", traffic(opts.Bandwidth), nanoseconds(opts.Latency.Nanoseconds()))
	return s
}
