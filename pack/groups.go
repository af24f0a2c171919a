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

// countGroups takes each group as an item.
func countGroups(lengths []int32, o *Options) (*census, error) {
	g, err := findGroups(lengths, o)
	if err != nil {
		return nil, err
	}
	c := &census{problem: problem{Options: o}, keys: make([]int32, g.len())}
	c.unfold = func(p *Plan) { g.unfold(p, lengths) }

	var (
		long    *TooLongError
		longest int64
	)
	keyOf := map[kind]int32{}
	counts := []int{0} // by key; key 0 is for groups that are left out
	for i := range g.len() {
		rows, k := g.members(i), kind{}
		for _, row := range rows {
			k.load = k.plus(o.loadOf(int(lengths[row])))
			k.length += int64(lengths[row])
		}
		switch {
		case len(rows) == 0:
		case len(rows) > o.MaxSamples:
			return nil, hint.With(fmt.Errorf("row %d: a group of %d samples exceeds the limit of %d in a batch", rows[0], len(rows), o.MaxSamples),
				"raise --max-samples")
		case !o.fits(k.load):
			long = cmp.Or(long, &TooLongError{int(rows[0]), k.length, 0, o.MaxTokens, o.Align, "group"})
			long.Count++
			longest = max(longest, k.tokens)
			c.lost.TooLongSamples += len(rows)
			c.lost.TooLongTokensLost += k.length
		default:
			if keyOf[k] == 0 {
				keyOf[k], counts = int32(len(counts)), append(counts, 0)
			}
			c.keys[i] = keyOf[k]
			counts[c.keys[i]]++
		}
	}
	if long != nil && o.TooLong == TooLongRefuse {
		return nil, hint.With(long, "raise --max-tokens to %d, or choose --too-long drop", longest)
	}

	c.kinds = slices.SortedFunc(maps.Keys(keyOf), func(a, b kind) int {
		return cmp.Or(cmp.Compare(a.tokens, b.tokens), cmp.Compare(a.cost, b.cost), cmp.Compare(keyOf[a], keyOf[b]))
	})
	c.table = slices.Repeat([]int32{none}, len(counts))
	for i, k := range c.kinds {
		c.table[keyOf[k]], c.kinds[i].count = int32(i), counts[keyOf[k]]
	}
	return c, nil
}

func findGroups(lengths []int32, o *Options) (groups, error) {
	switch {
	case o.Groups == nil && len(lengths)%o.GroupSize != 0:
		return groups{}, hint.With(fmt.Errorf("%d samples do not divide into groups of %d", len(lengths), o.GroupSize),
			"check --group-size, and that no row of a group was filtered out")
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
