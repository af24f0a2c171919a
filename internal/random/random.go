// Package random has the planners' generator.
package random

import "math/bits"

// A Source is the SplitMix64 generator. Unlike math/rand it inlines into the loops that run
// once a sample, and its output cannot change with the Go release.
type Source uint64

const golden = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio

// Fork derives an independent generator, so that concurrent stages need not share one.
func (r Source) Fork(label uint64) Source {
	r = Source(r.Next() ^ label)
	return Source(r.Next())
}

// At returns what Next would after i other calls.
func (r Source) At(i int) uint64 {
	z := uint64(r) + uint64(i+1)*golden
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

// Next returns the next number.
func (r *Source) Next() uint64 {
	*r += golden
	return r.At(-1)
}

// Below returns a number in [0, n), or 0 if n is 0.
func (r *Source) Below(n int) int {
	high, _ := bits.Mul64(r.Next(), uint64(n))
	return int(high)
}

// Spaced returns a number in [0, n) from the golden-ratio sequence, in which any few
// consecutive numbers are spread evenly over the range.
func (r *Source) Spaced(n int) int {
	*r += golden
	high, _ := bits.Mul64(uint64(*r), uint64(n))
	return int(high)
}

// Shuffle permutes s.
func Shuffle[T any](r *Source, s []T) {
	own := Source(r.Next())
	for i := range s { // ascending, so that the prefetcher loads s ahead of the swaps
		j, _ := bits.Mul64(own.At(i), uint64(i+1))
		s[i], s[j] = s[j], s[i]
	}
}
