package npy

import (
	"slices"

	"github.com/lockstep/lockstep/lengths/internal/packed"
)

// resemblesText reports whether the numbers that start raw follow each other as tokens do. In
// text, the same pairs of neighbours come up again and again. Lengths repeat no more as neighbours
// than far apart, unless they are sorted or grouped, and then neighbours are alike.
func resemblesText(raw []byte, d packed.Dtype) bool {
	const sample, far = 8192, 97
	var numbers []int64
	for item := range slices.Chunk(raw[:min(sample, len(raw)/d.Size)*d.Size], d.Size) {
		number, _ := d.Length(item)
		numbers = append(numbers, int64(number))
	}
	repeats := func(distance int) (n int) {
		seen := map[[2]int64]bool{}
		for i := distance; i < len(numbers); i++ {
			if a, b := numbers[i-distance], numbers[i]; max(a, b) > 2*min(a, b) {
				if seen[[2]int64{a, b}] {
					n++
				}
				seen[[2]int64{a, b}] = true
			}
		}
		return n
	}
	return repeats(1) > 30+repeats(far)*3/2
}
