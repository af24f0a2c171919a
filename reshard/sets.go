package reshard

import (
	"encoding/binary"
	"slices"
)

// A set is some ranks. Equal sets from one [sets] are the same pointer.
type set struct {
	ranks  []int // ascending
	number int32 // from 0, in order of creation
}

func (s *set) has(rank int) bool {
	_, found := slices.BinarySearch(s.ranks, rank)
	return found
}

func (s *set) hasAll(other *set) bool {
	return !slices.ContainsFunc(other.ranks, func(rank int) bool { return !s.has(rank) })
}

// sets interns sets of ranks.
type sets struct {
	byRanks map[string]*set
	unions  map[[2]*set]*set
}

func newSets() *sets { return &sets{map[string]*set{}, map[[2]*set]*set{}} }

func (s *sets) of(ranks []int) *set {
	ranks = slices.Clone(ranks)
	slices.Sort(ranks)
	ranks = slices.Compact(ranks)
	key := make([]byte, 0, 2*len(ranks))
	for _, rank := range ranks {
		key = binary.BigEndian.AppendUint16(key, uint16(rank))
	}
	found := s.byRanks[string(key)]
	if found == nil {
		found = &set{ranks, int32(len(s.byRanks))}
		s.byRanks[string(key)] = found
	}
	return found
}

// union takes a nil a for the empty set.
func (s *sets) union(a, b *set) *set {
	if a == nil {
		return b
	}
	pair := [2]*set{a, b}
	if s.unions[pair] == nil {
		s.unions[pair] = s.of(slices.Concat(a.ranks, b.ranks))
	}
	return s.unions[pair]
}
