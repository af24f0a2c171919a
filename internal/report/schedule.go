package report

import (
	"fmt"
	"math"
	"strings"

	"github.com/lockstep/lockstep/collective"
)

// Schedule summarizes an order of tasks.
func Schedule(plan *collective.Plan) Summary {
	var s Summary
	p := plan.Summary
	s.add("tasks", "%s on %s", number(p.Tasks), count(p.Actors, "actor"))
	if plan.Waves != nil {
		s.add("waves", "%s", number(p.Waves))
	}
	s.add("makespan", "%s (lower bound %s), %s", number(p.Makespan), number(p.LowerBound), aboveBound(p.Makespan, p.LowerBound))
	if p.Makespan > 0 {
		s.add("bottleneck", "%.80q, busy for %s", p.Bottleneck, number(p.BottleneckLoad))
		s.add("gain", "%.2fx over greedy waves (modelled)", float64(p.Baseline)/float64(p.Makespan))
	}
	return s
}

// ScheduleWarnings names the fields of a task file that had no effect, which may be misspelled.
func ScheduleWarnings(ignored []string) []string {
	if len(ignored) == 0 {
		return nil
	}
	var names []string
	for _, name := range ignored[:min(len(ignored), 8)] {
		names = append(names, fmt.Sprintf("%.40q", name))
	}
	if more := len(ignored) - len(names); more > 0 {
		names = append(names, number(more)+" more")
	}
	return []string{fmt.Sprintf("ignored %s; a task's fields are id, actors, cost and after", strings.Join(names, ", "))}
}

// aboveBound says how much a result could improve at most.
func aboveBound(result, bound int64) string {
	if result <= bound {
		return "optimal"
	}
	return fmt.Sprintf("within %.2f%% of optimal", math.Ceil(1e4*float64(result-bound)/float64(bound))/100)
}
