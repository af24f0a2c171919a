package reshard

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// fill divides a route into buckets of at most limit bytes. It makes them equal, because a
// chain moves at the pace of the largest bucket in it.
func fill(kinds []kind, r *route, limit int64) (buckets []Bucket) {
	elementSize := func(p Part) int64 { return int64(kinds[p.Tensor].ElementSize) }
	pending := slices.Clone(r.parts)
	slices.SortStableFunc(pending, func(a, b Part) int { return cmp.Compare(elementSize(b), elementSize(a)) })
	slices.Reverse(pending)

	for left := r.bytes; left > 0; {
		var b Bucket
		goal := ints.CeilDiv(left, ints.CeilDiv(left, limit))
		for b.Bytes < goal {
			top := len(pending) - 1
			part, unit := pending[top], elementSize(pending[top])
			if b.Bytes+unit > limit {
				break
			}
			room := (limit - b.Bytes) / unit
			if need := min(ints.CeilDiv(goal-b.Bytes, unit), room); part.elements() > need {
				if first, rest, ok := split(part.Box, need, room); ok {
					pending = append(pending[:top], Part{part.Tensor, rest}, Part{part.Tensor, first})
					continue
				}
			}
			pending = pending[:top]
			b.Parts, b.Bytes = append(b.Parts, part), b.Bytes+part.elements()*unit
		}
		buckets, left = append(buckets, b), left-b.Bytes
	}
	return buckets
}

// split cuts enough rows from a box to have need elements, or else as many as fit in room, or
// else one. Rows are slices of the outermost dimension that has several, since those are most
// often contiguous in memory. It reports false if all rows are needed and fit.
func split(b Box, need, room int64) (first, rest Box, ok bool) {
	d := slices.IndexFunc(b.Size, func(n int64) bool { return n > 1 })
	row := b.elements() / b.Size[d]
	rows := max(1, min(ints.CeilDiv(need, row), room/row))
	if d == 0 { // a row of a stack is a whole tensor's part, which is too coarse to round up to
		rows = max(1, need/row)
	}
	if rows >= b.Size[d] {
		return Box{}, Box{}, false
	}
	first, rest = b.clone(), b.clone()
	first.Size[d] = rows
	rest.Start[d], rest.Size[d] = b.Start[d]+rows, b.Size[d]-rows
	return first, rest, true
}
