package pack

import (
	"cmp"
	"slices"
	"sort"
)

// An item is cut as a line of tokens: those that its rows compute, end to end. The rows of a
// prefix tree are in depth-first order, so all that a stretch of the line needs from outside
// itself is on the path to its first token.
type item struct {
	load
	rows []segment
}

// A segment is the tokens that one row of an item computes.
type segment struct {
	row, origin int32 // the sample begins at that token of that row
	start, stop int64 // in the sample
	offset      int64 // of start, in the line
	before      int64 // the cost of the line up to there
}

func (s *segment) end() int64 { return s.offset + s.stop - s.start }

// at returns the place in the sample of a place in the line.
func (s *segment) at(x int64) int64 { return s.start + x - s.offset }

// A span is the stretch of a line from one token up to another.
type span struct{ from, to int64 }

func (s span) tokens() int64 { return s.to - s.from }

// Origin returns the token of its row at which a sample begins, given one of the sample's
// [Plan.Starts]. The origin is 0 unless the row was split.
func (o *Options) Origin(start int32) int32 {
	if o.TooLong != TooLongSplit {
		return 0
	}
	return start - start%int32(o.Limit())
}

// itemOf makes an item of batch b of a plan. It keeps its rows in memory, which it appends to.
func (o *Options) itemOf(p *Plan, b int, memory []segment) (item, []segment) {
	var sum load
	for i := p.Offsets[b]; i < p.Offsets[b+1]; i++ {
		s := segment{row: p.Samples[i], offset: sum.tokens, before: sum.cost}
		if p.Starts != nil {
			s.origin = o.Origin(p.Starts[i])
			s.start = int64(p.Starts[i] - s.origin)
		}
		s.stop = s.start + int64(p.Lengths[i])
		memory, sum = append(memory, s), sum.plus(load{s.stop - s.start, 1, o.Cost.Sample + o.Cost.between(s.start, s.stop)})
	}
	return item{sum, memory[len(memory)-int(sum.samples):]}, memory
}

// begun counts the rows that begin within the first x tokens. A row that computes nothing goes
// with the token before it.
func (it *item) begun(x int64) int {
	return sort.Search(len(it.rows), func(i int) bool { return min(it.rows[i].offset+1, it.rows[i].end()) > x })
}

// holder returns the index of the row that computes token x.
func (it *item) holder(x int64) int {
	if len(it.rows) == 1 {
		return 0
	}
	return sort.Search(len(it.rows), func(i int) bool { return it.rows[i].end() > x })
}

// depth returns how many earlier tokens the sample of token x has.
func (it *item) depth(x int64) int64 { return it.rows[it.holder(x)].at(x) }

// work returns the cost of computing a span.
func (it *item) work(s span, cost *Cost) int64 {
	return it.workTo(s.to, cost) - it.workTo(s.from, cost)
}

func (it *item) workTo(x int64, cost *Cost) int64 {
	switch x {
	case 0:
		return 0
	case it.tokens:
		return it.cost
	}
	last := &it.rows[0]
	if len(it.rows) > 1 {
		last = &it.rows[it.begun(x)-1]
	}
	return last.before + cost.Sample + cost.between(last.start, last.at(x))
}

// fetched counts the tokens that a rank needs from others if it holds these spans, which ascend.
func (it *item) fetched(held []span, cost *Cost) int64 {
	needed := slices.Clone(held)
	for _, s := range held {
		// A later row needs more only if it branches off higher up, and so has another window.
		highest := it.tokens
		for i := it.holder(s.from); i < len(it.rows) && it.rows[i].offset < s.to; i++ {
			row := &it.rows[i]
			if first := row.at(max(s.from, row.offset)); first < min(highest, row.stop) {
				needed, highest = it.appendPath(needed, i, first-cost.visible(first), first), first
			}
		}
	}
	slices.SortFunc(needed, func(a, b span) int { return cmp.Compare(a.from, b.from) })
	var tokens, covered int64
	for _, s := range needed {
		tokens, covered = tokens+max(0, s.to-max(s.from, covered)), max(covered, s.to)
	}
	for _, s := range held {
		tokens -= s.tokens()
	}
	return tokens
}

// appendPath appends the spans in which the tokens from low to high of a row's sample are computed.
func (it *item) appendPath(spans []span, row int, low, high int64) []span {
	for ; low < high; row-- {
		if s := &it.rows[row]; s.start < high {
			spans = append(spans, span{s.offset + max(low-s.start, 0), s.offset + high - s.start})
			high = s.start
		}
	}
	return spans
}
