package reshard

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Limits that keep byte counts and nanoseconds within 64 bits, and planning within memory.
const (
	maxRanks     = 1 << 16
	maxDims      = 16
	maxBytes     = 1 << 46 // of all tensors
	maxDelivered = 1 << 52 // to all receivers
	maxParts     = 1 << 23
	maxTransfers = 10_000_000
)

// A Tensor says where one tensor is, and where it must go.
type Tensor struct {
	Name        string // unique
	Shape       []int64
	ElementSize int // in bytes, as the tensor travels

	// From says who holds what, and To who must receive what. Shards may be empty and may
	// overlap. A rank may have several.
	From, To []Shard
}

// A Shard is a box of a tensor, of which each of some ranks has a replica.
type Shard struct {
	Box
	Ranks []int // senders and receivers share one numbering, from 0 to 65,535
}

// A Box is the elements of a tensor from Start[d] up to Start[d]+Size[d] in each dimension d.
type Box struct {
	Start []int64 `json:"start"`
	Size  []int64 `json:"size"`
}

// String writes the box as Python would index it: [0:4, 8:16].
func (b Box) String() string {
	spans := make([]string, min(len(b.Start), len(b.Size)))
	for d := range spans {
		spans[d] = fmt.Sprintf("%d:%d", b.Start[d], b.Start[d]+b.Size[d])
	}
	return "[" + strings.Join(spans, ", ") + "]"
}

func (b Box) elements() int64 {
	n := int64(1)
	for _, size := range b.Size {
		n *= size
	}
	return n
}

// stacked returns this box of each of n tensors in a stack.
func (b Box) stacked(n int64) Box {
	return Box{slices.Concat([]int64{0}, b.Start), slices.Concat([]int64{n}, b.Size)}
}

func (b Box) clone() Box { return Box{slices.Clone(b.Start), slices.Clone(b.Size)} }

// within reports whether b is a box, possibly empty, of a tensor with this shape.
func (b Box) within(shape []int64) bool {
	if len(b.Start) != len(shape) || len(b.Size) != len(shape) {
		return false
	}
	for d, n := range shape {
		if b.Start[d] < 0 || b.Size[d] < 0 || b.Start[d] > n || b.Size[d] > n-b.Start[d] {
			return false
		}
	}
	return true
}

// validate reports a malformed tensor, or else returns one more than the highest rank. The first
// tensor of a stack has the shards of all.
func validate(tensors []Tensor, stacks [][]int) (ranks int, err error) {
	names, room := make(map[string]bool, len(tensors)), int64(maxBytes)
	for _, t := range tensors {
		bytes, err := t.bytes(room)
		if names[t.Name] {
			err = errors.New("it is listed twice")
		}
		if err != nil {
			return 0, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		names[t.Name], room = true, room-bytes
	}
	for _, members := range stacks {
		t := tensors[members[0]]
		for _, shard := range slices.Concat(t.From, t.To) {
			if err := shard.validate(t.Shape); err != nil {
				return 0, fmt.Errorf("tensor %q: %w", t.Name, err)
			}
			ranks = max(ranks, slices.Max(shard.Ranks)+1)
		}
	}
	return ranks, nil
}

// bytes returns the size of a tensor, counting an empty dimension as 1, unless it exceeds room.
func (t Tensor) bytes(room int64) (int64, error) {
	if t.ElementSize < 1 || t.ElementSize > 16 {
		return 0, fmt.Errorf("an element must have from 1 to 16 bytes, not %d", t.ElementSize)
	}
	if len(t.Shape) > maxDims {
		return 0, fmt.Errorf("it has %d dimensions, and the limit is %d", len(t.Shape), maxDims)
	}
	bytes := int64(t.ElementSize)
	for _, n := range t.Shape {
		if n < 0 {
			return 0, fmt.Errorf("its shape %v has a negative size", t.Shape)
		}
		if n > room/bytes {
			return 0, fmt.Errorf("its shape %v takes the tensors past the limit of %d TiB", t.Shape, maxBytes>>40)
		}
		bytes *= max(n, 1)
	}
	return bytes, nil
}

func (s Shard) validate(shape []int64) error {
	if !s.within(shape) {
		return fmt.Errorf("the shard with start %v and size %v does not fit the shape %v", s.Start, s.Size, shape)
	}
	if len(s.Ranks) == 0 {
		return fmt.Errorf("the shard %v has no ranks", s.Box)
	}
	for _, rank := range s.Ranks {
		if rank < 0 || rank >= maxRanks {
			return fmt.Errorf("a rank must be from 0 to %d, not %d", maxRanks-1, rank)
		}
	}
	return nil
}
