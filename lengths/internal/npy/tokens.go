package npy

import (
	"slices"

	"github.com/lockstep/lockstep/lengths/internal/packed"
)

// doubts returns a warning if the numbers that start raw seem to be something other than lengths.
func doubts(raw []byte, d packed.Dtype) []string {
	const sample = 8192
	var numbers []int64
	for item := range slices.Chunk(raw[:min(sample, len(raw)/d.Size)*d.Size], d.Size) {
		number, _ := d.Length(item)
		numbers = append(numbers, int64(number))
	}
	switch {
	case resemblesText(numbers):
		return []string{"its numbers repeat in phrases, as token ids do, and each is taken for a sample's length; " +
			"if they are tokens, save the number of tokens in each sample instead"}
	case len(numbers) > 20 && numbers[0] == 0 && slices.IsSorted(numbers) && numbers[len(numbers)-1] > 8*int64(len(numbers)):
		return []string{"its numbers rise from 0, as offsets do, and each is taken for a sample's length; if they are offsets, save numpy.diff of them"}
	}
	return nil
}

// resemblesText reports whether numbers follow each other as tokens do. In
// text, the same pairs of neighbours come up again and again. Lengths repeat no more as neighbours
// than far apart, unless they are sorted or grouped, and then neighbours are alike.
func resemblesText(numbers []int64) bool {
	const far = 97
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
