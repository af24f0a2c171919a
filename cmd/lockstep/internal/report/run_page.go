package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/launch"
)

// RunPage pictures who waited when in a job.
func RunPage(s *launch.Summary, failure error) page.Page {
	p := page.Page{Command: "run", Headline: "No waiting was measured, since no collective came after start-up"}
	var facts Summary
	facts.add("ranks", "%s, in %s", number(len(s.Ranks)), count(s.Attempts, "attempt"))
	for _, finding := range s.Findings() {
		facts.add("waiting", "%s", finding)
	}
	if failure != nil {
		p.Warnings = strings.Split(failure.Error(), "\n")
	}
	if p.Facts = facts.Facts(); s.Seconds == 0 {
		return p
	}

	p.Headline = fmt.Sprintf("%s waited for %.1f%% of %s (measured)", count(len(s.Ranks), "rank"), 100*s.Waited(), nanoseconds(int64(1e9*s.Seconds)))
	timeline := page.Timeline{
		Title:   "Timeline by rank",
		Caption: "A rank waits from its call of a collective until the last rank's. Start-up and earlier attempts are left out.",
		X:       page.Axis{Label: "seconds", Max: s.Seconds, Unit: 1},
		Legend:  []page.Key{{Ink: page.Main, Label: "working"}, {Ink: page.Waste, Label: "waiting"}},
		Spans: func(yield func(page.Span) bool) {
			for row, r := range s.Ranks {
				for bin, percent := range r.Timeline {
					start := float64(bin) * s.BinSeconds
					end := max(start, min(start+s.BinSeconds, s.Seconds))
					middle := end - (end-start)*float64(min(percent, 100))/100
					if !yield(page.Span{Row: row, Start: start, End: middle}) || !yield(page.Span{Row: row, Kind: 1, Start: middle, End: end}) {
						return
					}
				}
			}
		},
	}
	for _, r := range s.Ranks {
		timeline.Rows = append(timeline.Rows, fmt.Sprintf("%d on %s", r.Rank, r.Node))
		timeline.Slots = max(timeline.Slots, len(r.Timeline), 1)
	}
	if slow := slices.IndexFunc(s.Ranks, func(r launch.RankSummary) bool { return s.Slowest != nil && r.Rank == *s.Slowest }); slow >= 0 {
		timeline.Bottleneck = []int{slow}
	}
	p.Charts = append(p.Charts, timeline.Chart())
	return p
}
