// Package heap is the planners' priority queue. container/heap would spend most of their time
// on interface calls.
package heap

// A Heap holds numbers under keys, and gives out the one with the least key.
type Heap []entry

type entry struct {
	key        int64
	tie, value int32
}

func (e entry) precedes(other entry) bool {
	return e.key < other.key || e.key == other.key && e.tie < other.tie
}

// Push adds a number. Equal keys leave in an order that depends only on the calls made.
func (h *Heap) Push(key int64, value int) { h.add(entry{key: key, value: int32(value)}) }

// PushOrdered adds a number that leaves before greater ones of the same key.
func (h *Heap) PushOrdered(key int64, value int32) { h.add(entry{key, value, value}) }

func (h *Heap) add(e entry) {
	*h = append(*h, e)
	s, i := *h, len(*h)-1
	for ; i > 0 && e.precedes(s[(i-1)/2]); i = (i - 1) / 2 {
		s[i] = s[(i-1)/2]
	}
	s[i] = e
}

// Key returns the least key.
func (h Heap) Key() int64 { return h[0].key }

// Value returns the number under the least key.
func (h Heap) Value() int { return int(h[0].value) }

// Pop removes and returns that number.
func (h *Heap) Pop() int {
	s := *h
	least, last := s.Value(), len(s)-1
	s[0] = s[last]
	if *h = s[:last]; last > 0 {
		h.Raise(s[0].key)
	}
	return least
}

// Raise gives that number a key that is no smaller.
func (h Heap) Raise(key int64) {
	moved, i := h[0], 0
	moved.key = key
	for child := 1; child < len(h); child = 2*i + 1 {
		if child+1 < len(h) && h[child+1].precedes(h[child]) {
			child++
		}
		if !h[child].precedes(moved) {
			break
		}
		h[i], i = h[child], child
	}
	h[i] = moved
}
