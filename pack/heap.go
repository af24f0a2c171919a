package pack

import "cmp"

// heap is a min-heap of numbers under int64 keys. container/heap would spend most of a
// deal's time on interface calls.
type heap []keyed

type keyed struct {
	key   int64
	value int
}

func (h *heap) push(key int64, value int) {
	*h = append(*h, keyed{})
	s, i := *h, len(*h)-1
	for ; i > 0 && s[(i-1)/2].key > key; i = (i - 1) / 2 {
		s[i] = s[(i-1)/2]
	}
	s[i] = keyed{key, value}
}

func (h *heap) pop() int {
	s := *h
	least, last := s[0].value, len(s)-1
	s[0] = s[last]
	if *h = s[:last]; last > 0 {
		h.raise(s[0].key)
	}
	return least
}

// raise gives the least entry a key that is no smaller.
func (h *heap) raise(key int64) {
	s, i := *h, 0
	moved := keyed{key, s[0].value}
	for child := 1; child < len(s); child = 2*i + 1 {
		if child+1 < len(s) && s[child+1].key < s[child].key {
			child++
		}
		if s[child].key >= key {
			break
		}
		s[i], i = s[child], child
	}
	s[i] = moved
}

func (a keyed) compare(b keyed) int {
	if a.key != b.key {
		return cmp.Compare(a.key, b.key)
	}
	return a.value - b.value
}
