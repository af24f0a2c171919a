package pack

import "math/bits"

// random is the SplitMix64 generator. Unlike math/rand it inlines into the loops that run
// once a sample, and its output cannot change with the Go release.
type random uint64

const golden = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio

// fork derives an independent generator, so that concurrent stages need not share one.
func (r random) fork(label uint64) random {
	r = random(r.next() ^ label)
	return random(r.next())
}

// at returns what next would after i other calls.
func (r random) at(i int) uint64 {
	z := uint64(r) + uint64(i+1)*golden
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

func (r *random) next() uint64 {
	*r += golden
	return r.at(-1)
}

// below returns a number in [0, n).
func (r *random) below(n int) int {
	high, _ := bits.Mul64(r.next(), uint64(n))
	return int(high)
}

// spaced returns a number in [0, n) from the golden-ratio sequence, in which any few
// consecutive numbers are spread evenly over the range.
func (r *random) spaced(n int) int {
	*r += golden
	high, _ := bits.Mul64(uint64(*r), uint64(n))
	return int(high)
}

func shuffle[T any](r *random, s []T) {
	own := random(r.next())
	for i := range s { // ascending, so that the prefetcher loads s ahead of the swaps
		j, _ := bits.Mul64(own.at(i), uint64(i+1))
		s[i], s[j] = s[j], s[i]
	}
}

// shuffleBlocks permutes the consecutive blocks of the given size that make up s.
func shuffleBlocks(r *random, s []int32, size int) {
	for i := len(s)/size - 1; i > 0; i-- {
		a, b := s[i*size:][:size], s[r.below(i+1)*size:][:size]
		for k := range a {
			a[k], b[k] = b[k], a[k]
		}
	}
}
