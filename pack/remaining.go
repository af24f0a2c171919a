package pack

import (
	"math/bits"

	"github.com/lockstep/lockstep/internal/ints"
)

const none = -1

// remaining holds the items that are not packed yet. It finds the longest that fits a given
// room, or draws one at random, in logarithmic time.
type remaining struct {
	kinds []kind
	left  []int
	size  int     // the sum of left
	tree  []int   // a Fenwick tree over left
	below []int32 // each kind itself, or once it has run out, one further down
}

func newRemaining(kinds []kind) *remaining {
	s := &remaining{
		kinds: kinds,
		left:  make([]int, len(kinds)),
		tree:  make([]int, len(kinds)+1),
		below: ints.Indices(len(kinds)),
	}
	for k := range kinds {
		s.take(int32(k), -kinds[k].count)
	}
	return s
}

func (s *remaining) take(k int32, n int) {
	s.left[k] -= n
	s.size -= n
	for i := int(k) + 1; i < len(s.tree); i += i & -i {
		s.tree[i] -= n
	}
	if s.left[k] == 0 {
		s.below[k] = k - 1
	}
}

// atOrBelow returns the last kind up to k that has items left, or none. An exhausted kind
// points further down, and each lookup shortens the path that it walks.
func (s *remaining) atOrBelow(k int32) int32 {
	found := k
	for found != none && s.below[found] != found {
		found = s.below[found]
	}
	for k != found {
		k, s.below[k] = s.below[k], found
	}
	return found
}

// longest returns the kind of the longest item with at most so many tokens, or none.
func (s *remaining) longest(tokens int64) int32 {
	last := s.atOrBelow(int32(len(s.kinds) - 1))
	if last == none || s.kinds[last].tokens <= tokens {
		return last
	}
	low, high := 0, int(last)
	for low < high {
		if mid := (low + high) / 2; s.kinds[mid].tokens <= tokens {
			low = mid + 1
		} else {
			high = mid
		}
	}
	return s.atOrBelow(int32(low - 1))
}

// upTo counts the items of kinds up to and including k.
func (s *remaining) upTo(k int32) (n int) {
	for i := int(k) + 1; i > 0; i -= i & -i {
		n += s.tree[i]
	}
	return n
}

// nth returns the kind of the item that has n items before it, shortest first.
func (s *remaining) nth(n int) int32 {
	k := 0
	for stride := 1 << bits.Len(uint(len(s.kinds))) >> 1; stride > 0; stride >>= 1 {
		if next := k + stride; next < len(s.tree) && s.tree[next] <= n {
			k, n = next, n-s.tree[next]
		}
	}
	return int32(k)
}
