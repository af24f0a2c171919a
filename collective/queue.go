package collective

import (
	"cmp"
	"slices"
)

// An entry is a task or an actor under a key. Equal keys leave the lower number first.
type entry struct {
	key int64
	n   int32
}

func (e entry) precedes(other entry) bool {
	return e.key < other.key || e.key == other.key && e.n < other.n
}

// A queue is a binary heap with its least entry at index 0. It is several times as fast as
// container/heap, which boxes each entry.
type queue []entry

func (q *queue) push(e entry) {
	*q = append(*q, e)
	q.lift(len(*q)-1, e)
}

// pop moves the gap at the top down to a leaf, and fills it with the last entry.
func (q *queue) pop() entry {
	heap, gap := *q, 0
	top, last := heap[0], len(heap)-1
	for child := 1; child < last; child = 2*gap + 1 {
		if child+1 < last && heap[child+1].precedes(heap[child]) {
			child++
		}
		heap[gap], gap = heap[child], child
	}
	heap.lift(gap, heap[last])
	*q = heap[:last]
	return top
}

func (q queue) lift(gap int, e entry) {
	for parent := (gap - 1) / 2; gap > 0 && e.precedes(q[parent]); parent = (gap - 1) / 2 {
		q[gap], gap = q[parent], parent
	}
	q[gap] = e
}

// sortedBy returns the numbers by ascending key, and in their given order among equal keys.
func sortedBy(numbers []int32, key func(int32) int64) []int32 {
	entries := make([]entry, len(numbers))
	for i, n := range numbers {
		entries[i] = entry{key(n), int32(i)}
	}
	slices.SortFunc(entries, func(a, b entry) int {
		if a.key == b.key {
			return int(a.n - b.n)
		}
		return cmp.Compare(a.key, b.key)
	})
	sorted := make([]int32, len(numbers))
	for i, e := range entries {
		sorted[i] = numbers[e.n]
	}
	return sorted
}
