package report

import (
	"fmt"
	"time"

	"github.com/lockstep/lockstep/offload"
)

// Offload summarizes an offload plan.
func Offload(plan *offload.Plan, opts offload.Options) Summary {
	var s Summary
	p := plan.Summary
	duration := func(seconds float64) string {
		if seconds >= 1 {
			return fmt.Sprintf("%.2fs", seconds)
		}
		return time.Duration(seconds * float64(time.Second)).Round(time.Microsecond).String()
	}
	s.add("trace", "%s, reading %s in %s", count(len(plan.Steps), "step"), size(p.TensorBytes), count(p.Tensors, "tensor"))
	s.add("arena", "%s of %s, with %s pinned (least budget %s)", size(p.ArenaBytes), size(opts.Budget), size(p.PinnedBytes), size(p.MinBudget))
	loaded := fmt.Sprintf("%s an iteration, in %s", size(p.LoadedBytes), count(p.Loads, "load"))
	if p.MinLoadedBytes > 0 {
		loaded += fmt.Sprintf(" (%.3fx the lower bound of %s)", float64(p.LoadedBytes)/float64(p.MinLoadedBytes), size(p.MinLoadedBytes))
	}
	s.add("loaded", "%s", loaded)
	s.add("policies", "best %s, belady %s, fifo %s, static pinning %s", size(p.BestBytes), size(p.BeladyBytes), size(p.FIFOBytes), size(p.StaticBytes))
	s.add("prefetch", "%s", count(p.Prefetch, "step"))
	s.add("time", "%s an iteration, from %s of loads at %s/s and %s of compute (modelled)",
		duration(p.Seconds), duration(p.LoadSeconds), size(opts.Bandwidth), duration(p.ComputeSeconds))
	return s
}
