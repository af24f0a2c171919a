package reshard

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// contents checks what each rank reads and writes against its shards.
func (c *checker) contents() error {
	for rank := range c.ranks {
		c.ranks[rank].holds, c.ranks[rank].needs = map[int][]Box{}, map[int][]Box{}
	}
	for i, t := range c.tensors {
		for n, shard := range slices.Concat(t.From, t.To) {
			for _, rank := range shard.Ranks {
				boxes := c.ranks[rank].needs
				if n < len(t.From) {
					boxes = c.ranks[rank].holds
				}
				boxes[i] = append(boxes[i], shard.Box)
			}
		}
	}
	return cmp.Or(parallel.Map(parallel.Split(len(c.ranks), 16), func(span parallel.Span) error {
		written := make([][]*Box, len(c.tensors))
		for rank := span.Low; rank < span.High; rank++ {
			if err := cmp.Or(c.reads(c.ranks[rank]), c.writes(c.ranks[rank], written)); err != nil {
				return fmt.Errorf("rank %d %w", rank, err)
			}
		}
		return nil
	})...)
}

func (c *checker) reads(r rankState) error {
	for _, bucket := range r.reads {
		for _, p := range c.plan.Buckets[bucket].Parts {
			if !slices.ContainsFunc(r.holds[p.Tensor], p.inside) {
				return fmt.Errorf("sends %v of %q, which it does not hold", p.Box, c.tensors[p.Tensor].Name)
			}
		}
	}
	return nil
}

// writes uses written, a list for each tensor, as scratch space.
func (c *checker) writes(r rankState, written [][]*Box) error {
	for _, bucket := range r.writes {
		parts := c.plan.Buckets[bucket].Parts
		for i := range parts {
			written[parts[i].Tensor] = append(written[parts[i].Tensor], &parts[i].Box)
		}
	}
	for i, parts := range written {
		if err := tiles(parts, r.needs[i]); err != nil {
			return fmt.Errorf("%w of %q", err, c.tensors[i].Name)
		}
		written[i] = parts[:0]
	}
	return nil
}

// tiles checks that parts do not overlap, that each is in some shard, and that those in a shard
// have as many elements as it has. Then they cover it exactly.
func tiles(parts []*Box, shards []Box) error {
	if len(parts) > 1 && len(parts[0].Start) > 0 {
		slices.SortFunc(parts, func(a, b *Box) int { return cmp.Compare(a.Start[0], b.Start[0]) })
	}
	for i, p := range parts {
		if !slices.ContainsFunc(shards, p.inside) {
			return fmt.Errorf("has no shard for the part %v", p)
		}
		for _, later := range parts[i+1:] {
			if p.overlaps(*later) {
				return fmt.Errorf("gets both %v and %v", p, later)
			}
			if later.Start[0] >= p.Start[0]+p.Size[0] {
				break
			}
		}
	}
	for _, shard := range shards {
		missing := shard.elements()
		for _, p := range parts {
			if p.inside(shard) {
				missing -= p.elements()
			}
		}
		if missing != 0 {
			return fmt.Errorf("never gets %d elements in %v", missing, shard)
		}
	}
	return nil
}

func (b Box) inside(outer Box) bool {
	for d, start := range b.Start {
		if start < outer.Start[d] || start+b.Size[d] > outer.Start[d]+outer.Size[d] {
			return false
		}
	}
	return true
}

func (b Box) overlaps(other Box) bool {
	for d, start := range b.Start {
		if start >= other.Start[d]+other.Size[d] || other.Start[d] >= start+b.Size[d] {
			return false
		}
	}
	return true
}
