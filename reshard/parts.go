package reshard

import (
	"cmp"
	"iter"
	"slices"
)

// A claim is a shard that is not empty.
type claim struct {
	*Shard
	holds bool
	set   *set // of its ranks, once a part has needed it
}

// parts cuts what is received of a tensor into parts. It yields each with the claims that contain
// it, and reuses the memory of both.
func parts(t Tensor) iter.Seq2[Box, []*claim] {
	return func(yield func(Box, []*claim) bool) {
		var claims []*claim
		shards := slices.Concat(t.From, t.To)
		for i := range shards {
			if shards[i].elements() > 0 {
				claims = append(claims, &claim{Shard: &shards[i], holds: i < len(t.From)})
			}
		}
		dims := len(t.Shape)
		s := slicer{Box{make([]int64, dims), make([]int64, dims)}, make([][]*claim, dims), yield}
		s.slice(claims, 0)
	}
}

type slicer struct {
	box    Box        // the part being narrowed down
	active [][]*claim // by dimension, the claims that reach the current slab
	yield  func(Box, []*claim) bool
}

// slice cuts dimension d wherever a claim starts or ends. Each slab is then cut along the next
// dimension by only the claims that reach it, which makes fewer parts than one grid would.
// It reports false if yield has.
func (s *slicer) slice(claims []*claim, d int) bool {
	if !slices.ContainsFunc(claims, func(c *claim) bool { return !c.holds }) {
		return true
	}
	if d == len(s.active) {
		return s.yield(s.box, claims)
	}
	slices.SortStableFunc(claims, func(a, b *claim) int { return cmp.Compare(a.Start[d], b.Start[d]) })
	end := func(c *claim) int64 { return c.Start[d] + c.Size[d] }

	active := s.active[d]
	for low := claims[0].Start[d]; len(claims)+len(active) > 0; {
		for ; len(claims) > 0 && claims[0].Start[d] == low; claims = claims[1:] {
			active = append(active, claims[0])
		}
		high := int64(maxBytes)
		if len(claims) > 0 {
			high = claims[0].Start[d]
		}
		for _, c := range active {
			high = min(high, end(c))
		}
		s.box.Start[d], s.box.Size[d] = low, high-low
		if !s.slice(active, d+1) {
			return false
		}
		active, low = slices.DeleteFunc(active, func(c *claim) bool { return end(c) == high }), high
	}
	s.active[d] = active
	return true
}
