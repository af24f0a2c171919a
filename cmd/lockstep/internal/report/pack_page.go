package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/pack"
)

// layoutWords are what a page calls the baselines and the work of one layout.
type layoutWords struct{ unbalanced, fixed, assigned, work, caveat string }

var (
	packedWords = layoutWords{"Unbalanced packing", "Padded batches", "first-fit-decreasing batches", "working", ""}
	paddedWords = layoutWords{"Length-sorted batches", "Fixed-size batches", "length-sorted batches", "working, padding included", ", not counting padding"}
)

// PackPage pictures a batch plan beside unbalanced batches of the same layout.
func PackPage(plan *pack.Plan, lengths []int32, opts pack.Options) (page.Page, error) {
	planned, unbalanced, err := pack.Costs(lengths, opts, plan)
	if err != nil {
		return page.Page{}, err
	}
	words := packedWords
	if opts.Layout == pack.LayoutPadded {
		words = paddedWords
	}
	s, before, after := plan.Summary, newRankLoads(unbalanced, plan, words.work), newRankLoads(planned, plan, words.work)
	if opts.ContextParallel {
		cut, fetch := pack.CutCosts(opts, plan)
		after.cut, after.fetch, after.work = byStepAndRank(cut, plan), byStepAndRank(fetch, plan), "whole samples"
	}
	steps := []baseline[int]{{words.unbalanced, before.steps()}}
	if opts.ContextParallel && int(slices.Max(lengths)) > opts.MaxTokens {
		steps = nil // the baseline has a larger budget
	}
	times := func(x float64) string { return fmt.Sprintf("%.3f×", x) }
	p := page.Page{
		Headline: fmt.Sprintf("%s, with ranks busy for %.2f%% of the modelled time%s", count(s.Steps, "step"), 100*s.Busy, words.caveat),
		Comparisons: []page.Comparison{
			compare("Time of an epoch (modelled)", times, 1/cmp.Or(s.MaxBusy, 1), 1/s.Busy,
				baseline[float64]{words.unbalanced, s.GainOverUnbalanced / s.Busy}, baseline[float64]{words.fixed, s.GainOverPadded / s.Busy}),
			compare("Steps", number, s.MinSteps, s.Steps, steps...),
		},
	}

	// Two close-ups on one scale show what a wait is. Two overviews then show that they are typical.
	shown := min(max(page.MaxBlocks/2/plan.Ranks, 1), 24, before.steps(), after.steps())
	length := max(before.time(shown), after.time(shown))
	p.Charts = append(p.Charts,
		before.closeUp("Before balancing", words.assigned+", assigned at random. In each, all ranks wait for the slowest.", shown, length),
		after.closeUp("After balancing", "this plan, on the same scale.", shown, length))
	if shown < max(before.steps(), after.steps()) {
		p.Charts = append(p.Charts, before.overview("The whole epoch, before balancing"), after.overview("The whole epoch, after balancing"))
	}
	p.Charts = append(p.Charts, lengthHistogram(lengths))
	return p, nil
}

// rankLoads holds the cost of each rank's batches, by step and then rank.
type rankLoads struct {
	ranks int
	costs []int64
	work  string // the legend for them

	// With context parallelism, the parts of each cost that are for spread samples and for fetching.
	cut, fetch []int64
}

func newRankLoads(batches []int64, plan *pack.Plan, work string) rankLoads {
	return rankLoads{ranks: plan.Ranks, costs: byStepAndRank(batches, plan), work: work}
}

func byStepAndRank(batches []int64, plan *pack.Plan) []int64 {
	perStep := plan.Ranks * plan.Accum
	sums := make([]int64, (len(batches)+perStep-1)/perStep*plan.Ranks)
	for b, cost := range batches {
		sums[b/perStep*plan.Ranks+b%plan.Ranks] += cost
	}
	return sums
}

func (l rankLoads) steps() int { return len(l.costs) / l.ranks }

func (l rankLoads) step(i int) []int64 { return l.costs[i*l.ranks:][:l.ranks] }

// ends returns when a rank is done with each kind of work in a step, in the legend's order.
func (l rankLoads) ends(step, rank int) []int64 {
	i := step*l.ranks + rank
	if l.fetch == nil {
		return l.costs[i : i+1]
	}
	return []int64{l.costs[i] - l.fetch[i] - l.cut[i], l.costs[i] - l.fetch[i], l.costs[i]}
}

// time returns how long the first steps take.
func (l rankLoads) time(steps int) (sum float64) {
	for i := range steps {
		sum += float64(slices.Max(l.step(i)))
	}
	return sum
}

func (l rankLoads) closeUp(title, caption string, steps int, length float64) page.Chart {
	t := l.timeline(steps, func(slowest float64) float64 { return slowest })
	t.Title, t.Caption = title, fmt.Sprintf("The first %s of %s", count(steps, "step"), caption)
	t.X = page.Axis{Label: "modelled time, in percent of the longer of the two", Max: length, Unit: length / 100}
	return t.Chart()
}

func (l rankLoads) overview(title string) page.Chart {
	t := l.timeline(l.steps(), func(float64) float64 { return 1 })
	t.Title, t.Caption = title, "Every step is drawn equally wide."
	t.X, t.Slots = page.Axis{Label: "step", Max: float64(l.steps())}, l.steps()
	return t.Chart()
}

// timeline lays the first steps end to end, each as wide as width says for its costliest rank.
func (l rankLoads) timeline(steps int, width func(slowest float64) float64) page.Timeline {
	t := page.Timeline{Legend: []page.Key{{Ink: page.Main, Label: l.work}, {Ink: page.Waste, Label: "idle"}}}
	if l.fetch != nil {
		t.Legend = slices.Insert(t.Legend, 1, page.Key{Ink: page.Second, Label: "pieces of spread samples"}, page.Key{Ink: page.Marked, Label: "fetching"})
	}
	for rank := range l.ranks {
		t.Rows = append(t.Rows, fmt.Sprint("rank ", rank))
	}
	t.Spans = func(yield func(page.Span) bool) {
		var start float64
		for i := range steps {
			slowest := float64(slices.Max(l.step(i)))
			end := start + width(slowest)
			for rank := range l.ranks {
				from := start
				for kind, until := range l.ends(i, rank) {
					to := start + width(slowest)*(float64(until)/slowest)
					if !yield(page.Span{Row: rank, Kind: kind, Start: from, End: to, ID: i}) {
						return
					}
					from = to
				}
				if !yield(page.Span{Row: rank, Kind: len(t.Legend) - 1, Start: from, End: end, ID: i}) {
					return
				}
			}
			start = end
		}
	}
	t.Note = func(s page.Span) string {
		step := l.step(s.ID)
		return fmt.Sprintf("step %d: rank %d is idle for %.2f%% of it", s.ID, s.Row, 100-100*float64(step[s.Row])/float64(slices.Max(step)))
	}
	return t
}

func lengthHistogram(lengths []int32) page.Chart {
	// A few very long samples would squeeze all others into one bin, so they share the last.
	var some []int32
	for i := 0; i < len(lengths); i += 1 + len(lengths)>>14 {
		some = append(some, lengths[i])
	}
	slices.Sort(some)
	longest := int(slices.Max(lengths))
	top := min(longest, 2*int(some[len(some)*99/100])+1)
	width := 1
	for top > 128*width {
		width *= 2
	}

	counts := make([]float64, max((top+width-1)/width, 1))
	for _, length := range lengths {
		counts[min(max(int(length)-1, 0)/width, len(counts)-1)]++
	}
	caption := fmt.Sprintf("%s as read, in bins of %s. The longest has %s", count(len(lengths), "sample"), count(width, "token"), number(longest))
	if longest > len(counts)*width {
		caption += ", and the last bin holds all that are beyond the axis"
	}
	return page.Columns{
		Title: "Lengths", Caption: caption + ".",
		X:      page.Axis{Label: "tokens", Max: float64(len(counts) * width)},
		Y:      page.Axis{Label: "samples"},
		Legend: []page.Key{{Ink: page.Main, Label: "samples"}}, Values: [][]float64{counts},
		Note: func(bin int) string {
			limit := (bin + 1) * width
			if bin == len(counts)-1 {
				limit = longest
			}
			return fmt.Sprintf("%s to %s tokens: %s", number(bin*width+min(bin, 1)), number(limit), count(int(counts[bin]), "sample"))
		},
	}.Chart()
}
