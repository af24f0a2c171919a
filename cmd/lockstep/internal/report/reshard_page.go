package report

import (
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/reshard"
)

// ReshardPage pictures a resharding plan.
func ReshardPage(plan *reshard.Plan) page.Page {
	s := plan.Summary
	p := page.Page{
		Headline: "Every receiver holds its shards already",
		Comparisons: []page.Comparison{
			compare("Time (modelled)", nanoseconds, s.LowerBound, s.Makespan, baseline[int64]{"Full broadcast", s.Broadcast}),
			compare("Bytes through the busiest rank", traffic, s.MinBusiestBytes, s.BusiestBytes, baseline[int64]{"Full broadcast", s.Bytes}),
		},
	}
	if len(plan.Transfers) > 0 {
		p.Headline = fmt.Sprintf("%s from %s to %s in a modelled %s", traffic(s.Bytes), count(s.Senders, "rank"), number(s.Receivers), nanoseconds(s.Makespan))
		p.Charts = []page.Chart{
			transferTimeline(plan, "What each rank sends", func(t reshard.Transfer) int { return t.From }),
			transferTimeline(plan, "What each rank receives", func(t reshard.Transfer) int { return t.To }),
		}
	}
	return p
}

// transferTimeline draws each transfer in the row of the rank at one of its ends.
func transferTimeline(plan *reshard.Plan, title string, end func(reshard.Transfer) int) page.Chart {
	bytes := map[int]int64{}
	for _, t := range plan.Transfers {
		bytes[end(t)] += plan.Buckets[t.Bucket].Bytes
	}
	ranks := slices.Sorted(maps.Keys(bytes))
	timeline := page.Timeline{
		Title: title, Caption: "A rank can send and receive at the same time. Gaps are waits.",
		X:      axisIn(plan.Summary.Makespan, 1000, "ns", "µs", "ms", "s"),
		Legend: []page.Key{{Ink: page.Main, Label: "from a holder"}, {Ink: page.Second, Label: "relayed"}},
	}
	timeline.X.Label = "modelled time, in " + timeline.X.Label
	for row, rank := range ranks {
		timeline.Rows = append(timeline.Rows, fmt.Sprint("rank ", rank))
		if rank == plan.Summary.BusiestRank && bytes[rank] == plan.Summary.BusiestBytes {
			timeline.Bottleneck = []int{row}
		}
	}
	timeline.Spans = func(yield func(page.Span) bool) {
		for i, t := range plan.Transfers {
			span := page.Span{Start: float64(t.Start), End: float64(t.End), ID: i}
			if span.Row, _ = slices.BinarySearch(ranks, end(t)); t.Relay {
				span.Kind = 1
			}
			if !yield(span) {
				return
			}
		}
	}
	timeline.Note = func(s page.Span) string {
		t := plan.Transfers[s.ID]
		return fmt.Sprintf("step %d: %s from rank %d to rank %d", t.Step, traffic(plan.Buckets[t.Bucket].Bytes), t.From, t.To)
	}
	return timeline.Chart()
}
