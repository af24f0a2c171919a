package collective

import (
	"cmp"
	"slices"
)

// sortedBy returns the numbers by ascending key, and in their given order among equal keys.
func sortedBy(numbers []int32, key func(int32) int64) []int32 {
	type entry struct {
		key int64
		n   int32
	}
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
