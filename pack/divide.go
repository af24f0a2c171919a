package pack

import (
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/heap"
	"github.com/lockstep/lockstep/internal/ints"
)

// A divider divides groups into runs of consecutive rows. Any part of a run that fits also fits,
// so taking the longest run each time makes the fewest.
type divider struct {
	*Options
	lengths []int32
}

// divide lists each group as the fewest runs that fit, and then makes so many extra runs where
// they are costliest. Only the extra ones depend on the cost.
func (d divider) divide(g groups, extraRuns int) groups {
	g = d.isolateLongRows(g)
	runs := make([]int, g.len())
	for i := range runs {
		runs[i] = d.fewestRuns(g.members(i), int64(d.capacity()))
	}
	if extraRuns > 0 {
		d.addRuns(g, runs, extraRuns)
	}
	var sizes []int32
	for i, n := range runs {
		sizes = append(sizes, d.equalRuns(g.members(i), n)...)
	}
	return groups{g.rows, runningSum(sizes)}
}

// isolateLongRows makes each row over the limit a group of its own, to be refused or dropped alone.
func (d divider) isolateLongRows(g groups) groups {
	offsets := slices.Clone(g.offsets)
	for i, row := range g.rows {
		if int(d.lengths[row]) > d.Limit() {
			offsets = append(offsets, int32(i), int32(i+1))
		}
	}
	slices.Sort(offsets)
	return groups{g.rows, slices.Compact(offsets)}
}

func (d divider) addRuns(g groups, runs []int, extra int) {
	var costliest heap.Heap
	costs := make([]int64, len(runs))
	for i := range runs {
		_, costs[i] = d.measure(g.members(i), d.lengths)
		costliest.PushOrdered(-costs[i]/int64(runs[i]), int32(i))
	}
	for extra > 0 && len(costliest) > 0 {
		if i := costliest.Pop(); runs[i] < len(g.members(i)) {
			runs[i], extra = runs[i]+1, extra-1
			costliest.PushOrdered(-costs[i]/int64(runs[i]), int32(i))
		}
	}
}

func (d divider) within(rows []int32, tokens int64) bool {
	s, _ := d.measure(rows, d.lengths)
	return s.tokens <= tokens && len(rows) <= d.MaxSamples
}

// firstRun returns how many of the first rows are within so many tokens, and at least 1.
func (d divider) firstRun(rows []int32, tokens int64) int {
	return 1 + gallop(len(rows)-1, func(n int) bool { return !d.within(rows[:n+2], tokens) })
}

// lastRun is firstRun from the other end.
func (d divider) lastRun(rows []int32, tokens int64) int {
	return 1 + gallop(len(rows)-1, func(n int) bool { return !d.within(rows[len(rows)-n-2:], tokens) })
}

func (d divider) fewestRuns(rows []int32, tokens int64) (runs int) {
	for ; len(rows) > 0; runs++ {
		rows = rows[d.firstRun(rows, tokens):]
	}
	return runs
}

// equalRuns returns the sizes of n runs. The largest has as few tokens as it can, and within that
// limit they have about as many rows.
func (d divider) equalRuns(rows []int32, n int) []int32 {
	if n == 1 {
		return []int32{int32(len(rows))}
	}
	tokens := int64(sort.Search(d.capacity(), func(tokens int) bool { return d.fewestRuns(rows, int64(tokens)) <= n }))

	holds := make([]int, n) // the most rows that the last so many runs can hold
	for i := 1; i < n; i++ {
		if holds[i] = holds[i-1]; holds[i] < len(rows) {
			holds[i] += d.lastRun(rows[:len(rows)-holds[i]], tokens)
		}
	}
	var sizes []int32
	for ; n > 0; n-- {
		size := min(max(ints.CeilDiv(len(rows), n), len(rows)-holds[n-1]), d.firstRun(rows, tokens))
		sizes, rows = append(sizes, int32(size)), rows[size:]
	}
	return sizes
}
