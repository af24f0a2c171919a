package pack

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// groups lists the rows of each group that have tokens. Groups run by their first row.
type groups struct{ rows, offsets []int32 }

func (g groups) len() int              { return len(g.offsets) - 1 }
func (g groups) members(i int) []int32 { return g.rows[g.offsets[i]:g.offsets[i+1]] }

// A shape is what makes groups interchangeable. The cost is no part of it, or the kinds would
// change with the cost, and the number of steps with them. Groups of one shape cost the same,
// but for a small difference under a window, where the first stands for all.
type shape struct {
	tokens, samples int64
	length          int64 // before alignment
	squares         int64 // the sum of the samples' squared tokens, which stands in for the cost
}

// measure returns the shape and the cost of a group. In the padded layout each of its samples
// counts as the longest.
func (o *Options) measure(rows, lengths []int32, longest int32) (s shape, cost int64) {
	for _, row := range rows {
		length := lengths[row]
		if o.Layout == LayoutPadded {
			length = longest
		}
		l := o.loadOf(int(length))
		s.tokens, s.samples, s.length = s.tokens+l.tokens, s.samples+1, s.length+int64(length)
		if o.Attention != AttentionLinear { // which needs no finer kinds
			s.squares += l.tokens * l.tokens
		}
		cost = min(cost+l.cost, maxEpochCost+1) // which the histogram refuses
	}
	return s, cost
}

// countGroups takes each group as an item.
func countGroups(lengths []int32, o *Options) (*histogram, error) {
	g, err := findGroups(lengths, o)
	if err != nil {
		return nil, err
	}
	c := &histogram{problem: problem{Options: o}, keys: make([]int32, g.len())}
	c.unfold = func(p *Plan) { g.unfold(p, lengths) }

	var (
		long                   *TooLongError
		mostLength, mostTokens int64
	)
	keyOf := map[shape]int32{}
	byKey := []kind{{}} // key 0 is for groups that are left out
	for i := range g.len() {
		rows := g.members(i)
		if len(rows) == 0 {
			continue
		}
		longest := lengths[*extreme(rows, func(row int32) int64 { return int64(lengths[row]) })]
		s, cost := o.measure(rows, lengths, longest)
		switch {
		case len(rows) > o.MaxSamples:
			return nil, hint.With(hint.Errorf("%s: a group of %d samples exceeds the limit of %d in a batch", hint.Row(rows[0]), len(rows), o.MaxSamples),
				"raise {MaxSamples}")
		case int(longest) > o.Limit() || s.tokens > int64(o.MaxTokens):
			if long == nil {
				long = o.groupTooLong(int(rows[0]), s, longest)
			}
			long.Count++
			mostLength, mostTokens = max(mostLength, int64(longest)), max(mostTokens, s.tokens)
			c.lost.TooLongSamples += len(rows)
			for _, row := range rows {
				c.lost.TooLongTokensLost += int64(lengths[row])
			}
		default:
			if keyOf[s] == 0 {
				keyOf[s], byKey = int32(len(byKey)), append(byKey, kind{load{s.tokens, s.samples, cost}, s.length, 0})
			}
			c.keys[i] = keyOf[s]
			byKey[c.keys[i]].count++
		}
	}
	if long != nil && o.TooLong == TooLongRefuse {
		return nil, hint.With(long, "raise %s, or choose {TooLong=drop}", o.limitsFor(int(mostLength), mostTokens))
	}

	c.table = slices.Repeat([]int32{none}, len(byKey))
	for _, s := range slices.SortedFunc(maps.Keys(keyOf), func(a, b shape) int {
		if o.Layout == LayoutPadded {
			return cmp.Or(cmp.Compare(a.tokens/a.samples, b.tokens/b.samples), cmp.Compare(a.samples, b.samples), cmp.Compare(a.length, b.length))
		}
		return cmp.Or(cmp.Compare(a.tokens, b.tokens), cmp.Compare(a.squares, b.squares), cmp.Compare(keyOf[a], keyOf[b]))
	}) {
		c.table[keyOf[s]], c.kinds = int32(len(c.kinds)), append(c.kinds, byKey[keyOf[s]])
	}
	return c, nil
}

func findGroups(lengths []int32, o *Options) (groups, error) {
	switch {
	case o.Groups == nil && len(lengths)%o.GroupSize != 0:
		return groups{}, hint.With(fmt.Errorf("%d samples do not divide into groups of %d", len(lengths), o.GroupSize),
			"check {GroupSize}, and that no row of a group was filtered out")
	case o.Groups != nil && len(o.Groups) != len(lengths):
		return groups{}, hint.With(fmt.Errorf("there are %d group labels for %d samples", len(o.Groups), len(lengths)),
			"give one label for each sample")
	}

	groupOf, byLabel := make([]int32, len(lengths)), map[int32]int32{}
	var sizes []int32
	for row, l := range lengths {
		if o.Groups == nil {
			groupOf[row] = int32(row / o.GroupSize)
		} else if i, seen := byLabel[o.Groups[row]]; seen {
			groupOf[row] = i
		} else {
			groupOf[row], byLabel[o.Groups[row]] = int32(len(sizes)), int32(len(sizes))
		}
		if int(groupOf[row]) == len(sizes) {
			sizes = append(sizes, 0)
		}
		if l > 0 {
			sizes[groupOf[row]]++
		}
	}

	g := groups{offsets: runningSum(sizes)}
	g.rows = make([]int32, g.offsets[len(sizes)])
	next := slices.Clone(g.offsets)
	for row, i := range groupOf {
		if lengths[row] > 0 {
			g.rows[next[i]] = int32(row)
			next[i]++
		}
	}
	return g, nil
}

func (g groups) unfold(p *Plan, lengths []int32) {
	rows, offsets := make([]int32, 0, len(g.rows)), make([]int32, len(p.Offsets))
	for b := 1; b < len(offsets); b++ {
		for _, i := range p.Samples[p.Offsets[b-1]:p.Offsets[b]] {
			rows = append(rows, g.members(int(i))...)
		}
		offsets[b] = int32(len(rows))
	}
	p.Samples, p.Lengths, p.Offsets = rows, make([]int32, len(rows)), offsets
	for i, row := range rows {
		p.Lengths[i] = lengths[row]
	}
}
