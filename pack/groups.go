package pack

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// groups lists the rows of each group that have tokens. Groups run by their first row.
// Once a group is divided, each of its runs is listed as a group.
type groups struct{ rows, offsets []int32 }

func (g groups) len() int              { return len(g.offsets) - 1 }
func (g groups) members(i int) []int32 { return g.rows[g.offsets[i]:g.offsets[i+1]] }

// start returns the first token that the i-th of some rows computes when they are planned together.
func (o *Options) start(rows []int32, i int) int32 {
	if o.Shared == nil || i == 0 {
		return 0
	}
	return o.Shared[rows[i]]
}

func longestOf(rows, lengths []int32) int32 {
	return lengths[*extreme(rows, func(row int32) int64 { return int64(lengths[row]) })]
}

// A shape is what makes groups interchangeable. The cost is no part of it, or the kinds would
// change with the cost, and the number of steps with them. Groups of one shape cost the same,
// but for a small difference under a window, where the first stands for all.
type shape struct {
	tokens, samples int64
	length          int64 // before alignment
	squares         int64 // the sum of the samples' squared tokens, which stands in for the cost
	images          int64 // the tokens of its images, rounded
}

// measure returns the shape and the cost of a group. In the padded layout each of its samples
// counts as the longest.
func (o *Options) measure(rows, lengths []int32) (s shape, cost int64) {
	longest := longestOf(rows, lengths)
	for i, row := range rows {
		length, start := lengths[row], int64(o.start(rows, i))
		if o.Layout == LayoutPadded {
			length = longest
		}
		l := o.loadOf(int(length))
		s.tokens, s.samples, s.length = s.tokens+l.tokens-start, s.samples+1, s.length+int64(length)-start
		if o.Attention != AttentionLinear { // which needs no finer kinds
			s.squares += l.tokens*l.tokens - start*start
		}
		cost = min(cost+l.cost-o.Cost.between(0, start), maxEpochCost+1) // which the histogram refuses
		s.images += o.imageTokens(row, start, l.tokens)
	}
	s.images = roundedImageTokens(s.images, s.tokens)
	return s, min(cost+o.Cost.Image*min(s.images, maxItemTokens), maxEpochCost+1)
}

// countGroups takes each group, or each run of a divided one, as an item.
func countGroups(lengths []int32, o *Options, extraRuns int) (*histogram, error) {
	g, err := findGroups(lengths, o)
	if err != nil {
		return nil, err
	}
	if o.DivideGroups {
		g = divider{o, lengths}.divide(g, extraRuns)
	}
	c := &histogram{problem: problem{Options: o}, keys: make([]int32, g.len())}
	c.unfold = func(p *Plan) { g.unfold(p, lengths, o) }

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
		longest := longestOf(rows, lengths)
		s, cost := o.measure(rows, lengths)
		switch {
		case len(rows) > o.MaxSamples:
			return nil, hint.With(hint.Errorf("%s: a group of %d samples exceeds the limit of %d in a batch", hint.Row(rows[0]), len(rows), o.MaxSamples),
				"raise {MaxSamples}")
		case int(longest) > o.Limit() || s.tokens > int64(o.capacity()):
			if long == nil {
				long = o.groupTooLong(int(rows[0]), s, longest)
			}
			long.Count++
			mostLength, mostTokens = max(mostLength, int64(longest)), max(mostTokens, s.tokens)
			c.lost.TooLongSamples += len(rows)
			c.droppedRows = append(c.droppedRows, rows...)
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
		limits := o.limitsFor(int(mostLength), mostTokens)
		if o.Shared != nil && !o.DivideGroups && int(mostLength) <= o.Limit() {
			return nil, hint.With(long, "raise %s, set {DivideGroups}, or choose {TooLong=drop}", limits)
		}
		return nil, hint.With(long, "raise %s, or choose {TooLong=drop}", limits)
	}

	c.table = slices.Repeat([]int32{none}, len(byKey))
	for _, s := range slices.SortedFunc(maps.Keys(keyOf), func(a, b shape) int {
		if o.Layout == LayoutPadded {
			return cmp.Or(cmp.Compare(a.tokens/a.samples, b.tokens/b.samples), cmp.Compare(a.samples, b.samples), cmp.Compare(a.length, b.length))
		}
		return cmp.Or(cmp.Compare(a.tokens, b.tokens), cmp.Compare(a.squares, b.squares), cmp.Compare(a.images, b.images), cmp.Compare(keyOf[a], keyOf[b]))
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
	case o.Shared != nil && len(o.Shared) != len(lengths):
		return groups{}, hint.With(fmt.Errorf("there are %d shared prefixes for %d samples", len(o.Shared), len(lengths)),
			"give the length of one for each sample, and 0 where it shares nothing")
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

	if err := validateShared(o.Shared, lengths, groupOf, len(sizes)); err != nil {
		return groups{}, err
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

func validateShared(shared, lengths, groupOf []int32, groups int) error {
	previous := make([]int32, groups) // the length of each group's latest row
	for row, n := range shared {
		if most := min(lengths[row], previous[groupOf[row]]); n < 0 || n > most {
			return hint.With(hint.Errorf("%s: its shared prefix must have from 0 to %d tokens, not %d", hint.Row(row), most, n),
				"count the leading tokens that a row has in common with the previous row of its group, and 0 for the first")
		}
		previous[groupOf[row]] = lengths[row]
	}
	return nil
}

func (g groups) unfold(p *Plan, lengths []int32, o *Options) {
	items, offsets := p.Samples, p.Offsets
	p.Samples, p.Lengths, p.Offsets = make([]int32, 0, len(g.rows)), make([]int32, 0, len(g.rows)), make([]int32, len(offsets))
	for b := 1; b < len(offsets); b++ {
		batch := items[offsets[b-1]:offsets[b]]
		if o.DivideGroups {
			slices.Sort(batch) // so that two runs of one group are adjacent
		}
		for _, item := range batch {
			rows := g.members(int(item))
			for i, row := range rows {
				p.Samples, p.Lengths = append(p.Samples, row), append(p.Lengths, lengths[row]-o.start(rows, i))
				if o.Shared != nil {
					p.Starts = append(p.Starts, o.start(rows, i))
				}
			}
		}
		p.Offsets[b] = int32(len(p.Samples))
	}
}
