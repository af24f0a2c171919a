package offload

import (
	"math/bits"
	"slices"
)

// A load has a fixed cost, which dwarfs the transfer of a bias or a norm. Grouping such tensors
// can waste no more room than they take in all, so that is held to a small share of the budget.
const (
	maxSmallTensor = 64 << 10
	maxGroupSize   = 1 << 20
	smallShare     = 128 // small tensors take at most one part in so many
)

// A group is a chunk: tensors that lie side by side and move as one.
type group struct {
	tensors  []tensor
	bytes    int64
	size     int64
	reads    []int
	accesses []access // as in a tensor
	turn     uint32   // an order in which every prefix of the chunks of one size is spread evenly over time
}

// group makes the chunks. A small tensor joins the small ones before it that are read as often,
// which keeps apart the phases of a model, such as an encoder and a decoder. A tensor that is
// written joins no other, so that nothing unchanged is stored with it.
func (m *model) group() []group {
	chunks := m.groupUpTo(m.smallSize())
	if slices.Min(m.room(chunks)) < 0 {
		return m.groupUpTo(-1)
	}
	return chunks
}

// smallSize returns the size of the largest tensor that counts as small.
func (m *model) smallSize() int64 {
	sizes := make([]int64, len(m.tensors))
	for i, t := range m.tensors {
		sizes[i] = t.size
	}
	slices.Sort(sizes)
	var total int64
	for _, size := range sizes {
		if total += size; total > m.Budget/smallShare {
			return min(size-1, maxSmallTensor)
		}
	}
	return maxSmallTensor
}

func (m *model) groupUpTo(small int64) []group {
	chunks := make([]group, 0, len(m.tensors))
	open := map[int]int{} // by number of reads, the chunk that is being filled
	for _, t := range m.tensors {
		i, ok := open[len(t.reads)]
		alone := t.size > small || t.accesses != nil
		if alone || !ok || chunks[i].size+t.size > maxGroupSize {
			i, chunks = len(chunks), append(chunks, group{accesses: t.accesses})
		}
		if !alone {
			open[len(t.reads)] = i
		}
		c := &chunks[i]
		c.tensors, c.reads = append(c.tensors, t), append(c.reads, t.reads...)
		c.bytes, c.size = c.bytes+t.bytes, c.size+t.size
	}
	seen := map[int64]uint32{}
	for i := range chunks {
		c := &chunks[i]
		slices.Sort(c.reads)
		c.reads = slices.Compact(c.reads)
		c.turn = bits.Reverse32(seen[c.size]) // van der Corput's sequence
		seen[c.size]++
	}
	return chunks
}

// room returns what each step's reads leave of the budget.
func (m *model) room(chunks []group) []int64 {
	room := slices.Repeat([]int64{m.Budget}, m.steps())
	for _, c := range chunks {
		for _, step := range c.reads {
			room[step] -= c.size
		}
	}
	return room
}
