package pack

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// Sharing is not free. The rest of a sample that shares a prefix is a segment, which attends to the
// prefix in further calls of the kernel on a CPU, and through a copy of the keys on a GPU. These
// charges are in thousandths of a token of the linear layers. They were tuned on a CPU, on a model
// with 256 hidden features and samples of 12 to 250 tokens.
const (
	segmentCharge = 500 // for each segment
	keyCharge     = 25  // for each token that a segment attends to
	rowCharge     = 20  // for each token that is computed in a batch that shares anything
)

// segmented returns what a batch of so many computed tokens pays for sharing anything.
func (c *Cost) segmented(tokens int64) int64 { return perMille(c.Token*tokens, rowCharge) }

// gain returns the cost that a sample of some length saves by taking its tokens up to start from the
// sample before it. The gain may be negative. A sample that computes nothing needs no segment, and
// one that begins with all of the sample before it only lengthens that sample's segment.
func (c *Cost) gain(start, length, lengthBefore int32) int64 {
	saved := c.between(0, int64(start))
	if start == 0 || start == length || start == lengthBefore {
		return saved
	}
	return saved - c.Token*(segmentCharge+keyCharge*int64(length))/1000
}

// A prefixTable says how many leading tokens any two rows have in common. For rows that are sorted
// by their tokens, that is the least of [Options.Prefixes] between them. Level i holds the least
// of each 2^i consecutive entries (Bender and Farach-Colton, 2000). An empty table shares nothing.
type prefixTable [][]int32

func newPrefixTable(prefixes []int32) (table prefixTable) {
	for level, width := prefixes, 1; len(level) > 0; width *= 2 {
		next := make([]int32, max(len(level)-width, 0))
		for i := range next {
			next[i] = min(level[i], level[i+width])
		}
		table, level = append(table, level), next
	}
	return table
}

// common takes two rows in ascending order.
func (t prefixTable) common(a, b int32) int64 {
	if t == nil {
		return 0
	}
	i := bits.Len32(uint32(b-a)) - 1
	return int64(min(t[i][a+1], t[i][b+1-1<<i]))
}

// longest returns the most leading tokens that a row has in common with any other row.
func (t prefixTable) longest(row int32) int64 {
	if t == nil {
		return 0
	}
	return int64(slices.Max(t[0][row:min(int(row)+2, len(t[0]))]))
}

func validatePrefixes(prefixes, lengths []int32) error {
	if len(prefixes) != len(lengths) {
		return hint.With(fmt.Errorf("there are %d prefixes for %d samples", len(prefixes), len(lengths)),
			"give the length of one for each sample, and 0 where it shares nothing")
	}
	return validateShared(prefixes, lengths, make([]int32, len(lengths)), 1)
}

// withinGroups returns options without Prefixes and Sizes, under which rows share prefixes only
// within their groups. If there are no groups, each run of rows that gain by sharing becomes a
// group that may be divided.
func (o Options) withinGroups(lengths []int32) (Options, error) {
	prefixes := o.Prefixes
	o.Prefixes, o.Sizes, o.Overhead = nil, nil, 0
	if prefixes == nil {
		return o, nil
	}
	if err := validatePrefixes(prefixes, lengths); err != nil {
		return o, err
	}
	shared := make([]int32, len(lengths))
	if !o.grouped() {
		cost := o.withDefaults().Cost
		o.Groups, o.GroupSize, o.DivideGroups = make([]int32, len(lengths)), 0, true
		for row, common := range prefixes {
			if o.Groups[row] = int32(row); common > 0 && cost.gain(common, lengths[row], lengths[row-1]) > 0 {
				shared[row], o.Groups[row] = common, o.Groups[row-1]
			}
		}
		o.Shared = shared
		return o, nil
	}
	g, err := findGroups(lengths, &o)
	if err != nil {
		return o, err
	}
	table := newPrefixTable(prefixes)
	for i := range g.len() {
		rows := g.members(i)
		for j := 1; j < len(rows); j++ {
			shared[rows[j]] = int32(table.common(rows[j-1], rows[j]))
		}
	}
	o.Shared = shared
	return o, nil
}

// WorthSharing says how many leading tokens each row of one batch should take from the row before.
// That is its entry of [Options.Prefixes], or 0 where sharing would save no time. Rows share more
// than saves time only if the batch would otherwise exceed MaxTokens.
func WorthSharing(lengths []int32, opts Options) ([]int32, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	if err := validatePrefixes(opts.Prefixes, lengths); err != nil {
		return nil, err
	}
	if err := opts.validateImages(lengths); err != nil {
		return nil, err
	}
	opts = opts.withDefaults()
	m, rows := newMeter(lengths, &opts), make([]int32, len(lengths))
	for row, length := range lengths {
		if err := within("a length", int(length), 1, maxItemTokens); err != nil {
			return nil, err
		}
		rows[row] = int32(row)
	}
	m.sharesAll = m.time(m.measure(rows)) == never
	return m.starts(rows), nil
}
