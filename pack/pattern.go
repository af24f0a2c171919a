package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// A load is what an item takes up, or the sum over several.
type load struct {
	tokens  int64 // aligned
	samples int64
	cost    int64
}

func (a load) plus(b load) load {
	return load{a.tokens + b.tokens, a.samples + b.samples, a.cost + b.cost}
}

func (a load) minus(b load) load {
	return load{a.tokens - b.tokens, a.samples - b.samples, a.cost - b.cost}
}

func (a load) times(n int) load {
	return load{a.tokens * int64(n), a.samples * int64(n), a.cost * int64(n)}
}

// loadOf returns the load of one sample.
func (o *Options) loadOf(length int) load {
	l := int64(ints.CeilDiv(length, o.Align) * o.Align)
	return load{l, 1, o.Cost.of(l)}
}

// batchLoad returns the load of a batch of samples, with any padding.
func (o *Options) batchLoad(lengths []int32) (sum load) {
	if o.Layout == LayoutPadded {
		return o.loadOf(int(slices.Max(lengths))).times(len(lengths))
	}
	for _, length := range lengths {
		sum = sum.plus(o.loadOf(int(length)))
	}
	return sum
}

func (o *Options) fits(l load) bool {
	return l.tokens <= int64(o.MaxTokens) && l.samples <= int64(o.MaxSamples)
}

type kind struct {
	load         // of one item
	length int64 // its tokens before alignment
	count  int   // of items
}

// A pattern with no kinds stands for filler.
type pattern struct {
	load   // of one copy
	kinds  []int32
	copies int
}

// A problem is a packing problem on kinds, which ascend by tokens, or in the padded layout by width.
type problem struct {
	*Options
	kinds []kind
}

func (p problem) total() (sum load) {
	for _, k := range p.kinds {
		sum = sum.plus(k.times(k.count))
	}
	return sum
}

func (p problem) items() (n int) {
	for _, k := range p.kinds {
		n += k.count
	}
	return n
}

// steps returns how many steps it takes to run so many batches.
func (p problem) steps(batches int) int { return ints.CeilDiv(batches, p.batchesPerStep()) }

func (p problem) add(to *pattern, k int32) {
	to.kinds = append(to.kinds, k)
	to.load = to.plus(p.kinds[k].load)
}

// remove takes the item at position i out of a pattern and returns its kind.
func (p problem) remove(from *pattern, i int) int32 {
	k := from.kinds[i]
	from.kinds = slices.Delete(from.kinds, i, i+1)
	from.load = from.minus(p.kinds[k].load)
	return k
}

func countBatches(patterns []pattern) (n int) {
	for _, b := range patterns {
		n += b.copies
	}
	return n
}

// countSlots returns the size of some patterns as the search sees them, without their copies.
func countSlots(patterns []pattern) (n int) {
	for _, b := range patterns {
		n += len(b.kinds)
	}
	return n
}

// detach makes one copy of patterns[i] a pattern of its own, which may then be changed,
// and returns its index.
func detach(patterns *[]pattern, i int) int {
	b := &(*patterns)[i]
	if b.copies == 1 {
		return i
	}
	b.copies--
	*patterns = append(*patterns, pattern{b.load, slices.Clone(b.kinds), 1})
	return len(*patterns) - 1
}
