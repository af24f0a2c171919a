package pack

import (
	"cmp"
	"math/bits"
	"sort"
)

// runningSum returns the sums of the first 0, 1, ..., len(s) elements.
func runningSum(s []int32) []int32 {
	sums := make([]int32, len(s)+1)
	for i, n := range s {
		sums[i+1] = sums[i] + n
	}
	return sums
}

// extreme points at the first element with the greatest key.
func extreme(s []int32, key func(int32) int64) *int32 {
	best := &s[0]
	for i := range s {
		if key(s[i]) > key(*best) {
			best = &s[i]
		}
	}
	return best
}

// most returns the greatest number up to limit that is allowed, or 0. All below it must be allowed too.
func most(limit int64, allowed func(int64) bool) int64 {
	return int64(sort.Search(int(max(limit, 0)), func(n int) bool { return !allowed(int64(n) + 1) }))
}

// perMille returns x*parts/1000 without overflow.
func perMille(x, parts int64) int64 { return x/1000*parts + x%1000*parts/1000 }

// mulDiv returns x*y/z without overflow. None may be negative, and y must be less than z.
func mulDiv(x, y, z int64) int64 {
	high, low := bits.Mul64(uint64(x), uint64(y))
	quotient, _ := bits.Div64(high, low, uint64(z))
	return int64(quotient)
}

// A keyed is a number to be sorted by its key.
type keyed struct {
	key   int64
	value int
}

func (a keyed) compare(b keyed) int {
	if a.key != b.key {
		return cmp.Compare(a.key, b.key)
	}
	return a.value - b.value
}
