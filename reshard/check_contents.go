package reshard

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// A shardID is the index of a tensor, and an index in its From or its To.
type shardID struct{ tensor, shard int32 }

// contents checks what each rank reads and writes against its shards.
func (c *checker) contents() error {
	for i, t := range c.tensors {
		for n, shard := range t.From {
			for _, rank := range shard.Ranks {
				c.ranks[rank].holds = append(c.ranks[rank].holds, shardID{int32(i), int32(n)})
			}
		}
		for n, shard := range t.To {
			for _, rank := range shard.Ranks {
				c.ranks[rank].needs = append(c.ranks[rank].needs, shardID{int32(i), int32(n)})
			}
		}
	}
	// A rank with the same shards and the same buckets as another needs no proof of its own.
	var distinct []int
	for rank, r := range c.ranks {
		if err := c.reads(r); err != nil {
			return fmt.Errorf("rank %d %w", rank, err)
		}
		slices.Sort(r.writes)
		alike := func(other int) bool {
			return slices.Equal(r.writes, c.ranks[other].writes) && slices.Equal(r.needs, c.ranks[other].needs)
		}
		if !slices.ContainsFunc(distinct, alike) {
			distinct = append(distinct, rank)
		}
	}
	return cmp.Or(parallel.Map(parallel.Split(len(distinct), 4), func(span parallel.Span) error {
		for _, rank := range distinct[span.Low:span.High] {
			if err := c.writes(c.ranks[rank]); err != nil {
				return fmt.Errorf("rank %d %w", rank, err)
			}
		}
		return nil
	})...)
}

func (c *checker) reads(r rankState) error {
	held := map[int][]Box{}
	for _, id := range r.holds {
		held[int(id.tensor)] = append(held[int(id.tensor)], c.tensors[id.tensor].From[id.shard].Box)
	}
	for _, bucket := range r.reads {
		for _, p := range c.plan.Buckets[bucket].Parts {
			if !slices.ContainsFunc(held[p.Tensor], p.inside) {
				return fmt.Errorf("sends %v of %q, which it does not hold", p.Box, c.tensors[p.Tensor].Name)
			}
		}
	}
	return nil
}

func (c *checker) writes(r rankState) error {
	needed, written := make([][]Box, len(c.tensors)), make([][]*Box, len(c.tensors))
	for _, id := range r.needs {
		needed[id.tensor] = append(needed[id.tensor], c.tensors[id.tensor].To[id.shard].Box)
	}
	for _, bucket := range r.writes {
		parts := c.plan.Buckets[bucket].Parts
		for i := range parts {
			written[parts[i].Tensor] = append(written[parts[i].Tensor], &parts[i].Box)
		}
	}
	for i, t := range c.tensors {
		if err := tiles(written[i], needed[i], t.Shape); err != nil {
			return fmt.Errorf("%w of %q", err, t.Name)
		}
	}
	return nil
}

// tiles checks that parts do not overlap, that each is in some shard, and that those in a shard
// have as many elements as it has. Then they cover it exactly.
func tiles(parts []*Box, shards []Box, shape []int64) error {
	var d int
	if len(parts) > 1 && len(shape) > 0 {
		d = thinnest(parts, shape)
		slices.SortFunc(parts, func(a, b *Box) int { return cmp.Compare(a.Start[d], b.Start[d]) })
	}
	for i, p := range parts {
		if !slices.ContainsFunc(shards, p.inside) {
			return fmt.Errorf("has no shard for the part %v", p)
		}
		for _, later := range parts[i+1:] {
			if p.overlaps(*later) {
				return fmt.Errorf("gets both %v and %v", p, later)
			}
			if later.Start[d] >= p.Start[d]+p.Size[d] {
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

// thinnest returns the dimension along which parts lie side by side the least, so that a sweep
// along it compares the fewest pairs.
func thinnest(parts []*Box, shape []int64) int {
	abreast := make([]float64, len(shape))
	for _, p := range parts {
		for d, size := range p.Size {
			abreast[d] += float64(size) / float64(shape[d])
		}
	}
	return slices.Index(abreast, slices.Min(abreast))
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
