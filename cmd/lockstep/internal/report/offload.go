package report

import (
	"fmt"

	"github.com/lockstep/lockstep/offload"
)

// Offload summarizes an offload plan.
func Offload(plan *offload.Plan, opts offload.Options) Summary {
	var s Summary
	p := plan.Summary
	s.add("trace", "%s, reading %s in %s", count(len(plan.Steps), "step"), size(p.TensorBytes), count(p.Tensors, "tensor"))
	s.add("arena", "%s of %s, with %s pinned (least budget %s)", size(p.ArenaBytes), size(opts.Budget), size(p.PinnedBytes), size(p.MinBudget))
	transfers := "loads"
	if p.Writes {
		transfers = "loads and stores"
		s.add("loaded", "%s an iteration, in %s", size(p.LoadedBytes), count(p.Loads, "load"))
		s.add("stored", "%s an iteration, in %s", size(p.StoredBytes), count(p.Stores, "store"))
		s.add("moved", "%s an iteration%s", size(p.MovedBytes()), overBound(p.MovedBytes(), p.MinMovedBytes))
	} else {
		s.add("loaded", "%s an iteration, in %s%s", size(p.LoadedBytes), count(p.Loads, "load"), overBound(p.LoadedBytes, p.MinLoadedBytes))
	}
	s.add("policies", "best %s, belady %s, fifo %s, static pinning %s", size(p.BestBytes), size(p.BeladyBytes), size(p.FIFOBytes), size(p.StaticBytes))
	s.add("prefetch", "%s", count(p.Prefetch, "step"))
	s.add("time", "%s an iteration, from %s of %s at %s/s and %s of compute (modelled)",
		modelledTime(p.Seconds), modelledTime(p.LoadSeconds+p.StoreSeconds), transfers, traffic(opts.Bandwidth), modelledTime(p.ComputeSeconds))
	return s
}

// overBound compares bytes with their lower bound, unless that is zero.
func overBound(bytes, bound int64) string {
	if bound == 0 {
		return ""
	}
	return fmt.Sprintf(" (%.3fx the lower bound of %s)", float64(bytes)/float64(bound), size(bound))
}

// modelledTime formats seconds, up to what a duration can hold.
func modelledTime(seconds float64) string { return nanoseconds(int64(min(seconds, 9e9) * 1e9)) }
