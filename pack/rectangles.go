package pack

import (
	"math"
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/ints"
)

// anyCost is a ceiling that leaves rectangles to the budget alone.
const anyCost = math.MaxInt64

// row returns the load of one row of a rectangle that is as wide as this item.
func (a load) row() load {
	if a.samples == 1 {
		return a
	}
	return load{a.tokens / a.samples, 1, a.cost / a.samples}
}

// maxRows returns the most rows that a rectangle of this width may have.
func (o *Options) maxRows(width int64) int64 {
	return min(int64(o.MaxTokens)/width, int64(o.MaxSamples))
}

// rectangle returns the pattern of one padded batch. Its cost counts the padding, and its
// tokens do not.
func (p problem) rectangle(kinds []int32, copies int) pattern {
	b := pattern{kinds: kinds, copies: copies}
	for _, k := range kinds {
		b.load = b.plus(p.kinds[k].load)
	}
	b.cost = b.samples * p.kinds[slices.Max(kinds)].row().cost
	return b
}

// A stack holds items in order of width, and rectangles are cut from its top: each takes the
// widest item left, and as many of the next as fit.
//
// Where all items have as many rows, no other way needs fewer rectangles. Trading an item of
// the first rectangle for a wider one from elsewhere leaves the first as it was, and makes the
// other no wider.
type stack struct {
	problem
	itemsUnder, rowsUnder []int // each kind, and then in all
	height                int   // the items that are left
}

func (p problem) stack() stack {
	s := stack{problem: p, itemsUnder: make([]int, len(p.kinds)+1), rowsUnder: make([]int, len(p.kinds)+1)}
	for k, kind := range p.kinds {
		s.itemsUnder[k+1] = s.itemsUnder[k] + kind.count
		s.rowsUnder[k+1] = s.rowsUnder[k] + kind.count*int(kind.samples)
	}
	s.height = s.itemsUnder[len(p.kinds)]
	return s
}

// top returns the kind of the widest item left.
func (s *stack) top() int { return sort.SearchInts(s.itemsUnder, s.height) - 1 }

// next returns the items in the next rectangle if it may cost no more than the ceiling, and how
// many such rectangles follow each other. The size is 0 if one item is too much.
func (s *stack) next(ceiling int64) (size, copies int) {
	k := s.top()
	row, each, left := s.kinds[k].row(), int(s.kinds[k].samples), s.height-s.itemsUnder[k]
	room := int(min(s.maxRows(row.tokens), ceiling/row.cost))
	if size = room / each; size < left {
		return size, (left - 1) / max(size, 1)
	}
	stay := s.rowsUnder[k] + left*each - room // the rows that find no room
	if stay <= 0 {
		return s.height, 1
	}
	last := sort.SearchInts(s.rowsUnder, stay) - 1
	return s.height - s.itemsUnder[last] - ints.CeilDiv(stay-s.rowsUnder[last], int(s.kinds[last].samples)), 1
}

// cut takes rectangles of one size off the stack, and appends their patterns.
func (s *stack) cut(patterns []pattern, size, copies int) []pattern {
	if copies > 1 && copies < minRepeats {
		return s.cut(s.cut(patterns, size, 1), size, copies-1)
	}
	kinds, k := make([]int32, size), s.top()
	for i := range kinds {
		for s.itemsUnder[k] >= s.height-i {
			k--
		}
		kinds[i] = int32(k)
	}
	s.height -= size * copies
	return append(patterns, s.rectangle(kinds, copies))
}

// count returns how many rectangles the items left need under a ceiling, or math.MaxInt if
// one of them is over it.
func (s stack) count(ceiling int64) (n int) {
	for s.height > 0 {
		size, copies := s.next(ceiling)
		if size == 0 {
			return math.MaxInt
		}
		s.height, n = s.height-size*copies, n+copies
	}
	return n
}

// fullRectangles cuts all items into rectangles that are as large as the budget allows.
func (p problem) fullRectangles() (patterns []pattern) {
	for s := p.stack(); s.height > 0; {
		size, copies := s.next(anyCost)
		patterns = s.cut(patterns, size, copies)
	}
	return patterns
}

// minRectangles returns a number of rectangles that no plan can undercut: the fewest if groups
// could be cut into parts of one size, each as wide as its group.
func (p problem) minRectangles() int {
	var part int64
	for _, k := range p.kinds {
		for rest := k.samples; rest > 0; { // Euclid's algorithm
			part, rest = rest, part%rest
		}
	}
	p.kinds = slices.Clone(p.kinds)
	for i, k := range p.kinds {
		p.kinds[i] = kind{load: k.row().times(int(part)), count: k.count * int(k.samples/part)}
	}
	return p.stack().count(anyCost)
}

// affords reports whether so many batches stay within maxEpochCost, however they are padded.
// Packed ones do, as the histogram has seen to.
func (p problem) affords(batches int) bool {
	if p.Layout == LayoutPacked {
		return true
	}
	all := p.total().samples
	return !slices.ContainsFunc(p.kinds, func(k kind) bool {
		return k.row().cost > maxEpochCost/min(all, int64(batches)*p.maxRows(k.row().tokens))
	})
}
