package rows

import (
	"container/heap"
	"math"
	"sync"
	"sync/atomic"
)

// SampleOptions bound a random sample of rows. The sample has MinRows rows if there are so many,
// and beyond that as many as both maxima allow.
type SampleOptions struct {
	Seed             uint64
	MinRows, MaxRows int
	MaxTokens        int64
}

// A Sampled row is kept with its tokens.
type Sampled struct {
	Block    *Block
	Offset   int // of the row in its block
	Tokens   []int32
	Labelled []bool // for each token; nil if the row has neither labels nor a loss mask
	Err      error  // why its lists cannot be used; reported only if the row stays in the sample
}

func (s *Sampled) key() uint64 { return s.Block.keys.At(s.Offset) }

// A sampler draws rows in one pass. Each row has a random key, which follows from the row's place,
// and the sample is the rows with the lowest keys that fit the bounds. The order in which workers
// offer rows therefore has no effect on the result.
type sampler struct {
	SampleOptions
	cutoff atomic.Uint64 // the key of the last row evicted; no row from that key up can be in the sample

	mu     sync.Mutex
	kept   highestKeyFirst
	tokens int64
}

func newSampler(opts SampleOptions) *sampler {
	s := &sampler{SampleOptions: opts}
	s.cutoff.Store(math.MaxUint64)
	return s
}

func (s *sampler) offer(row *Sampled) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if row.key() >= s.cutoff.Load() {
		return
	}
	heap.Push(&s.kept, row)
	s.tokens += int64(len(row.Tokens))
	for len(s.kept) > max(s.MinRows, 1) && (len(s.kept) > s.MaxRows || s.tokens > s.MaxTokens) {
		evicted := heap.Pop(&s.kept).(*Sampled)
		s.tokens -= int64(len(evicted.Tokens))
		s.cutoff.Store(evicted.key())
	}
}

type highestKeyFirst []*Sampled

func (h highestKeyFirst) Len() int           { return len(h) }
func (h highestKeyFirst) Less(i, j int) bool { return h[i].key() > h[j].key() }
func (h highestKeyFirst) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *highestKeyFirst) Push(row any)      { *h = append(*h, row.(*Sampled)) }

func (h *highestKeyFirst) Pop() any {
	last := len(*h) - 1
	row := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return row
}
