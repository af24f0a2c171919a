package checkpoint

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/reshard"
)

// A run is consecutive indices along one dimension.
type run struct{ start, size int64 }

// chunk returns the i-th of n parts as torch.chunk cuts them, so the last may be short or empty.
func (r run) chunk(n, i int) run {
	full := ints.CeilDiv(r.size, int64(n))
	low := min(int64(i)*full, r.size)
	return run{r.start + low, min(full, r.size-low)}
}

// A region is what one rank has of a tensor: for each dimension, the runs that it joins.
type region [][]run

func whole(shape []int64) (g region) {
	for _, n := range shape {
		g = append(g, []run{{0, n}})
	}
	return g
}

// chunk returns the i-th of n parts along the first dimension. A scalar stays whole.
func (g region) chunk(n, i int) region {
	if len(g) == 0 {
		return g
	}
	var length int64
	for _, r := range g[0] {
		length += r.size
	}
	want, part := run{0, length}.chunk(n, i), slices.Clone(g)
	part[0] = nil
	for _, r := range g[0] {
		low, high := max(want.start, 0), min(want.start+want.size, r.size)
		part[0] = append(part[0], run{r.start + low, high - low})
		want.start -= r.size
	}
	return part
}

// boxes returns the boxes that make up the region, leaving out empty ones.
func (g region) boxes() []reshard.Box {
	boxes := []reshard.Box{{}}
	for _, runs := range g {
		var longer []reshard.Box
		for _, b := range boxes {
			for _, r := range runs {
				if r.size > 0 {
					longer = append(longer, reshard.Box{Start: append(slices.Clip(b.Start), r.start), Size: append(slices.Clip(b.Size), r.size)})
				}
			}
		}
		boxes = longer
	}
	return boxes
}
