package reshard

import (
	"cmp"
	"fmt"
	"slices"
)

// A route is the parts that have the same holders and the same receivers.
type route struct {
	holders, receivers *set
	parts              []Part
	bytes              int64
}

// A claim is a shard that is not empty.
type claim struct {
	Box
	ranks *set
	holds bool
}

type cutter struct {
	sets      *sets
	routes    []*route
	byEnds    map[[2]*set]*route
	parts     int
	delivered int64

	index  int // of the tensor being cut
	tensor Tensor
	box    Box // the part being narrowed down
}

// cut divides what the receivers need into parts, and sorts those into routes.
func cut(tensors []Tensor) ([]*route, error) {
	c := cutter{sets: newSets(), byEnds: map[[2]*set]*route{}}
	for i, t := range tensors {
		var claims []claim
		for n, shard := range slices.Concat(t.From, t.To) {
			if shard.elements() > 0 {
				claims = append(claims, claim{shard.Box, c.sets.of(shard.Ranks), n < len(t.From)})
			}
		}
		c.index, c.tensor = i, t
		c.box = Box{make([]int64, len(t.Shape)), make([]int64, len(t.Shape))}
		if err := c.slice(claims, 0); err != nil {
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
	}
	return c.routes, nil
}

// slice cuts dimension d wherever a claim starts or ends. Each slab is then cut along the next
// dimension by only the claims that reach it, which makes fewer parts than one grid would.
func (c *cutter) slice(claims []claim, d int) error {
	if !slices.ContainsFunc(claims, func(k claim) bool { return !k.holds }) {
		return nil
	}
	if d == len(c.tensor.Shape) {
		return c.add(claims)
	}
	edges := make([]int64, 0, 2*len(claims))
	for _, k := range claims {
		edges = append(edges, k.Start[d], k.Start[d]+k.Size[d])
	}
	slices.Sort(edges)
	edges = slices.Compact(edges)
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.Start[d], b.Start[d]) })

	var active []claim
	for i, edge := range edges[:len(edges)-1] {
		active = slices.DeleteFunc(active, func(k claim) bool { return k.Start[d]+k.Size[d] == edge })
		for ; len(claims) > 0 && claims[0].Start[d] == edge; claims = claims[1:] {
			active = append(active, claims[0])
		}
		c.box.Start[d], c.box.Size[d] = edge, edges[i+1]-edge
		if err := c.slice(active, d+1); err != nil {
			return err
		}
	}
	return nil
}

// add puts the current box, which all these claims contain, on its route.
func (c *cutter) add(claims []claim) error {
	var holders, receivers *set
	for _, k := range claims {
		if k.holds {
			holders = c.sets.union(holders, k.ranks)
		} else {
			receivers = c.sets.union(receivers, k.ranks)
		}
	}
	if holders == nil {
		return fmt.Errorf("rank %d must receive %v, but no rank sends it", receivers.ranks[0], c.box)
	}
	bytes := c.box.elements() * int64(c.tensor.ElementSize)
	c.parts, c.delivered = c.parts+1, c.delivered+bytes*int64(len(receivers.ranks))
	if c.parts > maxParts {
		return fmt.Errorf("the shards so far cut the tensors into more than the limit of %d parts", maxParts)
	}
	if c.delivered > maxDelivered {
		return fmt.Errorf("the receivers so far need more than the limit of %d TiB in all", maxDelivered>>40)
	}
	ends := [2]*set{holders, receivers}
	r := c.byEnds[ends]
	if r == nil {
		r = &route{holders: holders, receivers: receivers}
		c.byEnds[ends], c.routes = r, append(c.routes, r)
	}
	r.parts, r.bytes = append(r.parts, Part{c.index, c.box.clone()}), r.bytes+bytes
	return nil
}
