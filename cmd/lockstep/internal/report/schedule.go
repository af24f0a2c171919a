package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/collective"
)

// Schedule summarizes an order of tasks.
func Schedule(plan *collective.Plan, tick planfile.Tick) Summary {
	var s Summary
	p, time := plan.Summary, timeIn(tick)
	s.add("tasks", "%s on %s", number(p.Tasks), count(p.Actors, "actor"))
	if plan.Waves != nil {
		s.add("waves", "%s", number(p.Waves))
	}
	s.add("makespan", "%s (lower bound %s), %s", time(p.Makespan), time(p.LowerBound), aboveBound(p.Makespan, p.LowerBound))
	if p.Makespan > 0 {
		s.add("bottleneck", "%.80q, busy for %s", p.Bottleneck, time(p.BottleneckLoad))
		s.add("gain", "%.2fx over greedy waves (modelled)", float64(p.Baseline)/float64(p.Makespan))
	}
	return s
}

// ScheduleWarnings says what in a task file may be a slip: fields that had no effect, and costs
// that only some tasks lack.
func ScheduleWarnings(tasks *planfile.Tasks) (warnings []string) {
	var names []string
	for _, name := range tasks.Ignored[:min(len(tasks.Ignored), 8)] {
		names = append(names, fmt.Sprintf("%.40q", name))
	}
	if more := len(tasks.Ignored) - len(names); more > 0 {
		names = append(names, number(more)+" more")
	}
	if names != nil {
		warnings = append(warnings, fmt.Sprintf("ignored %s; a task's fields are id, actors, cost and after", strings.Join(names, ", ")))
	}
	if 0 < tasks.Costless && tasks.Costless < len(tasks.List) {
		warnings = append(warnings, fmt.Sprintf("took 1 as the missing cost of %s of the %s", number(tasks.Costless), count(len(tasks.List), "task")))
	}
	return warnings
}

// timeIn returns a function that gives ticks in the unit of the costs, with fractions to nine digits.
func timeIn(tick planfile.Tick) func(int64) string {
	if tick.Decimals == 0 {
		return number[int64]
	}
	return func(ticks int64) string {
		time, _ := strconv.ParseFloat(fmt.Sprintf("%.9g", float64(ticks)/math.Pow10(tick.Decimals)), 64)
		text := strconv.FormatFloat(time, 'f', -1, 64)
		return number(int64(time)) + strings.TrimLeft(text, "0123456789")
	}
}

// aboveBound says how much a result could improve at most.
func aboveBound(result, bound int64) string {
	if result <= bound {
		return "optimal"
	}
	return fmt.Sprintf("within %.2f%% of optimal", math.Ceil(1e4*float64(result-bound)/float64(bound))/100)
}
