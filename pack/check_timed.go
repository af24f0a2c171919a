package pack

import (
	"errors"
	"fmt"
	"slices"
)

// These checks are for a step with Prefixes or Sizes.

// timedStep checks that each row is planned once, that it shares only what it has in common with
// the row before it, and that the summary is true.
func (c *checker) timedStep() error {
	p := c.plan
	if p.Summary.Steps != 1 || c.Prefixes != nil && len(c.Prefixes) != len(c.lengths) {
		return errors.New("it is not one step of the rows that have the prefixes")
	}
	var sum Summary
	batchOf, times := slices.Repeat([]int32{none}, len(c.lengths)), make([]int64, c.Ranks)
	for b := range c.count() {
		entries := c.appendEntries(nil, b)
		time, err := c.timedBatch(b, entries)
		if err != nil {
			return err
		}
		if times[b%c.Ranks] += time; c.isFiller(b) {
			continue
		}
		for _, e := range entries {
			if batchOf[e.row] != none {
				return fmt.Errorf("row %d is planned twice", e.row)
			}
			batchOf[e.row] = e.batch
			sum.Samples, sum.Tokens, sum.SharedTokens = sum.Samples+1, sum.Tokens+int64(e.stop-e.start), sum.SharedTokens+int64(e.start)
		}
	}
	if err := c.wholeGroups(batchOf); err != nil {
		return err
	}
	switch s, time := p.Summary, slices.Max(times); {
	case sum.Samples != s.Samples || sum.Tokens != s.Tokens || sum.SharedTokens != s.SharedTokens:
		return fmt.Errorf("it holds %d samples, computes %d tokens and shares %d, but its summary says %d, %d and %d",
			sum.Samples, sum.Tokens, sum.SharedTokens, s.Samples, s.Tokens, s.SharedTokens)
	case time != s.Time:
		return fmt.Errorf("it takes the time %d, but its summary says %d", time, s.Time)
	case s.MinTime > time:
		return fmt.Errorf("it takes the time %d, which is below its lower bound of %d", time, s.MinTime)
	}
	return nil
}

// timedBatch checks one batch, and returns its time.
func (c *checker) timedBatch(b int, entries []entry) (int64, error) {
	seen := map[int32]bool{}
	for i, e := range entries {
		before := entries[max(i-1, 0)]
		switch {
		case e.stop != c.lengths[e.row] || e.stop == 0 || e.stop > c.limit():
			return 0, fmt.Errorf("row %d ends at token %d in batch %d", e.row, e.stop, b)
		case c.Prefixes != nil && i > 0 && e.row <= before.row:
			return 0, fmt.Errorf("batch %d holds row %d out of order", b, e.row)
		case e.start > 0 && (i == 0 || e.start > slices.Min(c.Prefixes[before.row+1:e.row+1])):
			return 0, fmt.Errorf("row %d begins at token %d in batch %d, which lacks its earlier tokens", e.row, e.start, b)
		case c.Prefixes == nil && seen[c.label(e.row)] && (c.label(before.row) != c.label(e.row) || before.row >= e.row):
			return 0, fmt.Errorf("batch %d does not hold the group of row %d together and in order", b, e.row)
		}
		if c.Prefixes == nil && c.grouped() {
			seen[c.label(e.row)] = true
		}
	}
	used := c.used(c.plan.Lengths[c.plan.Offsets[b]:c.plan.Offsets[b+1]])
	if used > c.MaxTokens || len(entries) > c.MaxSamples {
		return 0, fmt.Errorf("batch %d is over budget with %d tokens in %d samples", b, used, len(entries))
	}
	return c.timedLoad(c.plan, b).cost, nil
}

// wholeGroups checks that no row is lost, and that no group is divided without permission.
func (c *checker) wholeGroups(batchOf []int32) error {
	batchOfGroup := map[int32]int32{}
	for row, b := range batchOf {
		switch {
		case c.lengths[row] == 0:
		case b == none:
			return fmt.Errorf("row %d is lost", row)
		case c.grouped() && !c.DivideGroups:
			if first, ok := batchOfGroup[c.label(int32(row))]; ok && first != b {
				return fmt.Errorf("the group of row %d is divided", row)
			}
			batchOfGroup[c.label(int32(row))] = b
		}
	}
	return nil
}
