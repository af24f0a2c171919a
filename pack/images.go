package pack

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// imageLevels is how finely the samples of one length are sorted into kinds by the part of their
// tokens that belongs to images. The search's work follows the number of kinds.
const imageLevels = 8

// Images says where a row's images are. Several images count as if they followed each other.
type Images struct {
	Start  int32 // the first token of the first image
	Tokens int32 // the tokens of all images
}

// before returns how many of a row's tokens before some token belong to its images.
func (i Images) before(token int64) int64 { return min(max(token-int64(i.Start), 0), int64(i.Tokens)) }

// imageTokens returns how many of a row's tokens from start to stop belong to its images.
func (o *Options) imageTokens(row int32, start, stop int64) int64 {
	if o.Images == nil {
		return 0
	}
	return max(o.Images[row].before(stop)-o.Images[row].before(start), 0)
}

// imageCost returns what the vision tower adds to the cost of a row's tokens from start to stop.
func (o *Options) imageCost(row int32, start, stop int64) int64 {
	return o.Cost.Image * o.imageTokens(row, start, stop)
}

// plannedImageCost returns what the vision tower adds to the cost of batch b of a plan.
func (o *Options) plannedImageCost(p *Plan, b int) (cost int64) {
	for i := p.Offsets[b]; i < p.Offsets[b+1] && o.Images != nil; i++ {
		var start int64
		if p.Starts != nil {
			start = int64(p.Starts[i])
		}
		cost += o.imageCost(p.Samples[i], start, start+int64(p.Lengths[i]))
	}
	return cost
}

// leastImageCost returns the cost of all rows' images if each row shares all that it can. That is a
// lower bound only for the whole step, since any other row may compute the images of a few rows.
func (m *meter) leastImageCost(rows []int32) (cost int64) {
	for i, row := range rows {
		var common int64
		if i > 0 {
			common = m.prefixes.common(rows[i-1], row)
		}
		cost += m.imageCost(row, common, int64(m.lengths[row]))
	}
	return cost
}

// roundedImageTokens rounds an item's image tokens to one of a few parts of all its tokens.
func roundedImageTokens(images, tokens int64) int64 {
	if images == 0 {
		return 0
	}
	return (2*images*imageLevels + tokens) / (2 * tokens) * tokens / imageLevels
}

// withImages divides each kind of samples by their image tokens, which a function gives for the
// item with some number and length. The kinds do not depend on the cost.
func (c *histogram) withImages(imageTokens func(item int, length int64) int64) *histogram {
	if c.Images == nil {
		return c
	}
	type variant struct {
		kind   int32
		images int64
	}
	variants, counts := make([]variant, len(c.keys)), map[variant]int{}
	for item, key := range c.keys {
		if variants[item].kind = c.kindOf(key); variants[item].kind != none {
			length := c.kinds[variants[item].kind].length
			variants[item].images = roundedImageTokens(imageTokens(item, length), length)
			counts[variants[item]]++
		}
	}
	byLength, keyOf := c.kinds, map[variant]int32{} // Key 0 is for samples that are left out.
	c.kinds, c.table, c.keys = nil, []int32{none}, make([]int32, len(variants))
	for _, v := range slices.SortedFunc(maps.Keys(counts), func(a, b variant) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.images, b.images))
	}) {
		k := byLength[v.kind]
		k.cost, k.count = k.cost+c.Cost.Image*v.images, counts[v]
		keyOf[v], c.table, c.kinds = int32(len(c.table)), append(c.table, int32(len(c.kinds))), append(c.kinds, k)
	}
	for item, v := range variants {
		c.keys[item] = keyOf[v]
	}
	return c
}

func (o *Options) validateImages(lengths []int32) error {
	switch {
	case o.Images == nil:
		return nil
	case o.Layout == LayoutPadded || o.ContextParallel:
		return hint.With(errors.New("images are counted only in whole, packed samples"), "leave out {Images}")
	case len(o.Images) != len(lengths):
		return hint.With(fmt.Errorf("there are %d entries of images for %d samples", len(o.Images), len(lengths)),
			"give one for each sample, with 0 tokens where the sample has no image")
	}
	for row, images := range o.Images {
		if images.Start < 0 || images.Tokens < 0 || int64(images.Start)+int64(images.Tokens) > int64(max(lengths[row], 0)) {
			return hint.Errorf("%s: its images must lie within its %d tokens", hint.Row(row), lengths[row])
		}
	}
	return nil
}
