package pack

import (
	"cmp"
	"slices"
)

// A lineRun is some consecutive items of the line, as one batch.
type lineRun struct {
	part
	price
	items []part
}

// cutLine cuts items into runs, each as long as a time and a number of tokens allow. An item that
// exceeds those limits by itself is a run of its own.
func (s *stepSearch) cutLine(items []part, time int64, tokens int) (runs []lineRun) {
	for len(items) > 0 {
		var r lineRun
		for i := range items {
			together := s.joined(&r.part, &items[i])
			p := s.price(together)
			if i > 0 && (p.time > time || p.tokens > int64(tokens)) {
				break
			}
			r.add(&items[i], together)
			r.price, r.items = p, items[:i+1]
		}
		runs, items = append(runs, r), items[len(r.items):]
	}
	return runs
}

// levelCuts cuts the line into at most so many runs, under the lowest limit on their time that it
// finds. The line must fit that many runs.
func (s *stepSearch) levelCuts(batches int) []lineRun {
	best := s.cutLine(s.items, never-1, s.MaxTokens)
	low, high := int64(0), slices.MaxFunc(best, func(a, b lineRun) int { return cmp.Compare(a.time, b.time) }).time
	for len(s.items) > len(best) && high-low > high/closeEnough+1 {
		middle := low + (high-low)/2
		if runs := s.cutLine(s.items, middle, s.MaxTokens); len(runs) <= batches {
			best, high = runs, middle
		} else {
			low = middle
		}
	}
	return best
}

// cheapestCuts cuts the line of the padded layout into the rectangles whose times have the least
// sum, by dynamic programming. No rectangle of several items may take much over a rank's share.
func (s *stepSearch) cheapestCuts() (runs []lineRun) {
	n, ceiling := len(s.items), int64(never-1)
	if s.Ranks > 1 {
		ceiling = s.minTime + s.minTime/4
	}
	least, end := make([]int64, n+1), make([]int, n) // for the items from each one on
	for i := n - 1; i >= 0; i-- {
		b := bulk{widest: s.items[i].widest}
		for j := i; j < n; j++ {
			b.whole = b.whole.plus(s.items[j].whole)
			time := s.time(b)
			if j > i && time > ceiling {
				break
			}
			if j == i || time+least[j+1] <= least[i] {
				least[i], end[i] = time+least[j+1], j+1
			}
		}
	}
	for i := 0; i < n; i = end[i] {
		runs = append(runs, s.cutLine(s.items[i:end[i]], never-1, s.MaxTokens)...)
	}
	return runs
}
