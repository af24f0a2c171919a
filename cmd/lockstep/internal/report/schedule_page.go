package report

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/collective"
)

// SchedulePage pictures an order of tasks.
func SchedulePage(plan *collective.Plan, file *planfile.Tasks) page.Page {
	s, tasks, time := plan.Summary, file.List, timeIn(file.Tick)
	p := page.Page{
		Headline: fmt.Sprintf("An order for %s on %s: %s", count(s.Tasks, "task"), count(s.Actors, "actor"), aboveBound(s.Makespan, s.LowerBound)),
		Comparisons: []page.Comparison{
			compare("Makespan (modelled)", time, s.LowerBound, s.Makespan, baseline[int64]{"Greedy waves", s.Baseline}),
		},
	}
	if s.Makespan == 0 {
		return p
	}

	axis := page.Axis{Label: "time, in the unit of the costs", Max: float64(s.Makespan)}
	if file.Tick.Decimals > 0 {
		axis.Unit = math.Pow10(file.Tick.Decimals)
	}
	names, rowOf := actorRows(tasks)
	p.Charts = append(p.Charts, page.Timeline{
		Title:   "Timeline by actor",
		Caption: "The bottleneck is the actor with the largest load. Gaps are waits.",
		X:       axis,
		Legend:  []page.Key{{Ink: page.Main, Label: "sending"}, {Ink: page.Second, Label: "receiving"}},
		Rows:    names, Bottleneck: []int{rowOf[s.Bottleneck]},
		Spans: func(yield func(page.Span) bool) {
			for t, task := range tasks {
				start := plan.Starts[t]
				for i, actor := range task.Actors {
					if !yield(page.Span{Row: rowOf[actor], Kind: min(i, 1), Start: float64(start), End: float64(start + task.Cost), ID: t}) {
						return
					}
				}
			}
		},
		Note: func(span page.Span) string {
			task := tasks[span.ID]
			return fmt.Sprintf("%s: starts at %s, costs %s", task.ID, time(plan.Starts[span.ID]), time(task.Cost))
		},
	}.Chart())
	return p
}

// actorRows puts the actors that ever send first, and r2 before r10.
func actorRows(tasks []collective.Task) (names []string, rowOf map[string]int) {
	rowOf = map[string]int{}
	for _, task := range tasks {
		for _, actor := range task.Actors[1:] {
			if _, seen := rowOf[actor]; !seen {
				rowOf[actor] = 1
			}
		}
		rowOf[task.Actors[0]] = 0
	}
	stem := func(name string) string { return strings.TrimRight(name, "0123456789") }
	names = slices.SortedFunc(maps.Keys(rowOf), func(a, b string) int {
		return cmp.Or(rowOf[a]-rowOf[b], cmp.Compare(stem(a), stem(b)), len(a)-len(b), cmp.Compare(a, b))
	})
	for row, name := range names {
		rowOf[name] = row
	}
	return names, rowOf
}
