package pack

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/parallel"
)

// grain is the least work, in items or batches, that is worth a thread.
const grain = 1 << 15

// A histogram sorts the items of a dataset into kinds.
type histogram struct {
	problem
	keys  []int32 // one an item: its length, or its kind if it is a group or any row has images
	table []int32 // the kind of each key, or none; the last entry serves all larger keys
	lost  Summary // what was left out or cut

	droppedRows []int32 // those of the groups that are too long

	// unfold turns a plan that lists items into one that lists rows.
	unfold func(*Plan)
}

func (c *histogram) kindOf(key int32) int32 { return c.table[min(int(key), len(c.table)-1)] }

// shortest returns the first item of the shortest kind.
func (c *histogram) shortest() int32 {
	return int32(slices.IndexFunc(c.keys, func(key int32) bool { return c.kindOf(key) == 0 }))
}

// newHistogram finds the items, and refuses them if no plan could hold them.
func newHistogram(lengths []int32, o *Options, extraRuns int) (*histogram, error) {
	c, err := countItems(lengths, o, extraRuns)
	if err != nil {
		return nil, err
	}
	return c, c.validate()
}

// countItems finds the items. Groups are divided extraRuns more often than the budget demands.
func countItems(lengths []int32, o *Options, extraRuns int) (*histogram, error) {
	if len(lengths) > maxEntries {
		return nil, errTooMany
	}
	t := tallyLengths(lengths, o)
	if t.invalid != none {
		return nil, invalidLength(t.invalid, lengths[t.invalid], o)
	}
	if err := o.validateImages(lengths); err != nil {
		return nil, err
	}

	var (
		c   *histogram
		err error
	)
	switch {
	case o.grouped():
		c, err = countGroups(lengths, o, extraRuns)
	case t.long == 0 || o.TooLong == TooLongTruncate || o.TooLong == TooLongDrop:
		c = countSamples(lengths, t, o).withImages(func(row int, length int64) int64 { return o.imageTokens(int32(row), 0, length) })
	case o.TooLong == TooLongSplit:
		c, err = countPieces(lengths, o)
	default:
		row := slices.IndexFunc(lengths, func(l int32) bool { return int(l) > o.Limit() })
		long, longest := o.sampleTooLong(row, lengths[row]), int(slices.Max(lengths))
		long.Count = t.long
		err = hint.With(long, "raise %s, or choose {TooLong=truncate|drop|split}", o.limitsFor(longest, o.loadOf(longest).tokens))
	}
	if err != nil {
		return nil, err
	}
	c.lost.EmptySamples = t.counts[0]
	return c, nil
}

var errTooMany = hint.With(fmt.Errorf("more than %d samples", maxEntries), "plan the dataset in parts")

func invalidLength(row int, length int32, o *Options) error {
	if length < 0 {
		return hint.With(hint.Errorf("%s: the length %d is negative", hint.Row(row), length), "give each sample's number of tokens")
	}
	return hint.With(hint.Errorf("%s: %d tokens exceed the limit of %d for one sample", hint.Row(row), length, maxItemTokens),
		"lower %s to that limit and choose {TooLong=split}", o.limitName())
}

func (c *histogram) validate() error {
	switch {
	case len(c.kinds) == 0 && c.lost.TooLongSamples > 0:
		limit := hint.Text{c.limitName()}
		if c.grouped() && c.MaxLength > 0 {
			limit = hint.Textf("{MaxLength} or {MaxTokens}")
		}
		return hint.With(fmt.Errorf("all %d samples are too long, so none would be left", c.lost.TooLongSamples), "raise %s", limit)
	case len(c.kinds) == 0:
		return hint.With(errors.New("no sample has any tokens"), "check that the data is tokenized and not empty")
	}
	spare := int64(maxEpochCost)
	for _, k := range c.kinds {
		if k.cost > spare/int64(k.count) {
			return errTooCostly
		}
		spare -= k.cost * int64(k.count)
	}
	if c.ContextParallel && c.Cost.Fetch > spare/c.total().tokens { // the slowest rank of a round may fetch all of it
		return errTooCostly
	}
	return nil
}

// A tally counts the lengths within the limit.
type tally struct {
	counts     []int
	long       int // samples over the limit
	longTokens int64
	invalid    int // the first row whose length is negative or beyond all limits, or none
}

func tallyLengths(lengths []int32, o *Options) tally {
	parts := parallel.Map(parallel.Split(len(lengths), grain), func(span parallel.Span) tally {
		t, limit := tally{invalid: none}, o.Limit()
		counts := []int{0}
		for i, length := range lengths[span.Low:span.High] {
			switch l := int(length); {
			case uint(l) < uint(len(counts)):
				counts[l]++
			case l < 0 || min(l, limit) > maxItemTokens:
				t.invalid = span.Low + i
				return t
			case l > limit:
				t.long++
				t.longTokens += int64(l)
			default:
				counts = extend(counts, l+1)
				counts[l]++
			}
		}
		t.counts = counts
		return t
	})
	sum := tally{invalid: none}
	for _, t := range parts {
		if t.invalid != none {
			return t
		}
		sum.counts = extend(sum.counts, len(t.counts))
		for l, n := range t.counts {
			sum.counts[l] += n
		}
		sum.long += t.long
		sum.longTokens += t.longTokens
	}
	return sum
}

// extend pads s with zeros to at least n elements.
func extend(s []int, n int) []int { return append(s, make([]int, max(0, n-len(s)))...) }

// countSamples takes each sample as an item, truncating or dropping the long ones.
func countSamples(lengths []int32, t tally, o *Options) *histogram {
	c := &histogram{
		problem: problem{Options: o},
		keys:    lengths,
		lost:    Summary{TooLongSamples: t.long, TooLongTokensLost: t.longTokens},
		unfold:  func(*Plan) {},
	}
	truncate := t.long > 0 && o.TooLong == TooLongTruncate
	if truncate {
		t.counts = extend(t.counts, o.Limit()+1)
		t.counts[o.Limit()] += t.long
		c.lost.TooLongTokensLost -= int64(t.long) * int64(o.Limit())
	}
	c.table = slices.Repeat([]int32{none}, len(t.counts))
	for l, n := range t.counts {
		if l > 0 && n > 0 {
			c.table[l] = int32(len(c.kinds))
			c.kinds = append(c.kinds, kind{o.loadOf(l), int64(l), n})
		}
	}
	if !truncate {
		c.table = append(c.table, none)
	}
	return c
}

// Splitting may make either so many pieces, or so many for each sample. Without a limit, a few
// bytes of input could ask for all the memory there is.
const maxPieces, maxPiecesEach = 1 << 26, 16

// countPieces cuts long samples into pieces as long as the limit, and takes each as an item.
func countPieces(lengths []int32, o *Options) (*histogram, error) {
	limit, n, long := o.Limit(), 0, 0
	for _, l := range lengths {
		if n += ints.CeilDiv(int(l), limit); int(l) > limit {
			long++
		}
	}
	if n > maxEntries {
		return nil, errTooMany
	}
	if most := max(maxPieces, maxPiecesEach*len(lengths)); n > most {
		return nil, hint.With(fmt.Errorf("splitting would make %d pieces, and the limit is %d", n, most),
			"raise %s, and check that these are lengths in tokens", o.limitName())
	}
	pieces, rows, starts := make([]int32, 0, n), make([]int32, 0, n), make([]int32, 0, n)
	for row, l := range lengths {
		for start := 0; start < int(l); start += limit {
			pieces = append(pieces, int32(min(int(l)-start, limit)))
			rows, starts = append(rows, int32(row)), append(starts, int32(start))
		}
	}

	c := countSamples(pieces, tallyLengths(pieces, o), o).withImages(func(piece int, length int64) int64 {
		return o.imageTokens(rows[piece], int64(starts[piece]), int64(starts[piece])+length)
	})
	c.lost.TooLongSamples = long
	c.unfold = func(p *Plan) {
		p.Starts = make([]int32, len(p.Samples))
		for i, piece := range p.Samples {
			p.Samples[i], p.Starts[i] = rows[piece], starts[piece]
		}
	}
	return c, nil
}
