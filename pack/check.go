package pack

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// Check verifies that a plan keeps the promises of [NewPlan] for these lengths and options,
// and that its summary counts steps, samples and tokens truly. It does not judge quality.
func Check(lengths []int32, opts Options, plan *Plan) error {
	if err := opts.Validate(); err != nil {
		return err
	}
	if err := opts.validateImages(lengths); err != nil {
		return err
	}
	if opts.ContextParallel {
		var err error
		if opts, err = opts.withinGroups(lengths); err != nil {
			return err
		}
	}
	c := checker{Options: opts.withDefaults(), plan: plan, lengths: lengths}
	checks := []func() error{c.shape, c.budgets, c.coverage, c.groups, c.filler, c.order}
	if c.timed() {
		checks = []func() error{c.shape, c.entries, c.timedStep, c.filler}
	} else if c.hasStops() || c.DivideGroups && c.grouped() {
		checks = []func() error{c.shape, c.entries, c.batches, c.samples, c.filler, c.order}
	}
	for _, check := range checks {
		if err := check(); err != nil {
			return fmt.Errorf("invalid plan: %w", err)
		}
	}
	return nil
}

type checker struct {
	Options
	plan    *Plan
	lengths []int32
	fillers []bool // by batch, if there is filler
}

// hasStops reports whether an entry may be any part of its sample.
func (c *checker) hasStops() bool { return c.Shared != nil || c.Prefixes != nil || c.ContextParallel }

func (c *checker) count() int { return len(c.plan.Offsets) - 1 }

func (c *checker) rows(b int) []int32 { return c.plan.Samples[c.plan.Offsets[b]:c.plan.Offsets[b+1]] }

func (c *checker) isFiller(b int) bool { return c.fillers != nil && c.fillers[b] }

func (c *checker) start(entry int32) int32 {
	if c.plan.Starts == nil {
		return 0
	}
	return c.plan.Starts[entry]
}

func (c *checker) aligned(length int32) int {
	if c.Align == 1 {
		return int(length)
	}
	return int(length) + (c.Align-int(length)%c.Align)%c.Align
}

// used returns how much of the budget some samples take up together.
func (c *checker) used(lengths []int32) (tokens int) {
	if c.Layout == LayoutPadded {
		return len(lengths) * c.aligned(slices.Max(lengths))
	}
	for _, length := range lengths {
		tokens += c.aligned(length)
	}
	return tokens
}

// scope returns the number of batches over which a sample or a group may lie.
func (c *checker) scope() int {
	if c.ContextParallel {
		return c.Ranks
	}
	return 1
}

// limit returns the most tokens that one sample may have.
func (c *checker) limit() int32 {
	limit := min(c.scope()*c.MaxTokens/c.Align*c.Align, math.MaxInt32)
	if c.MaxLength > 0 && c.MaxLength < limit {
		limit = c.MaxLength
	}
	return int32(limit)
}

// label names a row's group, which without groups is the row alone.
func (c *checker) label(row int32) int32 {
	if c.Groups != nil {
		return c.Groups[row]
	}
	return row / int32(max(c.GroupSize, 1))
}

func (c *checker) shape() error {
	p := c.plan
	switch {
	case p.Ranks != c.Ranks || p.Accum != c.Accum:
		return fmt.Errorf("it is for %d ranks with %d batches a step", p.Ranks, p.Accum)
	case p.Summary.Steps < 1 || c.count() != p.Summary.Steps*c.Ranks*c.Accum:
		return fmt.Errorf("%d batches are not %d whole steps", c.count(), p.Summary.Steps)
	case p.Offsets[0] != 0 || int(p.Offsets[c.count()]) != len(p.Samples):
		return errors.New("the offsets do not span the samples")
	case (p.Starts != nil || c.hasStops()) && len(p.Starts) != len(p.Samples), p.Starts != nil && !c.hasStops() && c.TooLong != TooLongSplit:
		return errors.New("the starts do not belong to the samples")
	case len(p.Lengths) != len(p.Samples):
		return errors.New("the lengths do not belong to the samples")
	case c.ContextParallel && len(p.Fetched) != c.count():
		return errors.New("the fetched tokens do not belong to the batches")
	case len(p.Filler) != p.Summary.FillerBatches:
		return errors.New("the summary miscounts filler")
	case c.Groups != nil && len(c.Groups) != len(c.lengths):
		return errors.New("the group labels do not belong to the lengths")
	case c.Shared != nil && len(c.Shared) != len(c.lengths):
		return errors.New("the shared prefixes do not belong to the lengths")
	}
	if len(p.Filler) > 0 {
		c.fillers = make([]bool, c.count())
	}
	for i, b := range p.Filler {
		if b < 0 || int(b) >= c.count() || i > 0 && b <= p.Filler[i-1] {
			return errors.New("the filler is not an ascending list of batches")
		}
		c.fillers[b] = true
	}
	return nil
}

// budgets checks each batch by the lengths that the plan claims, which coverage then verifies.
func (c *checker) budgets() error {
	type totals struct {
		samples int
		tokens  int64
		err     error
	}
	p, limit, sum := c.plan, c.limit(), totals{}
	for _, part := range parallel.Map(parallel.Split(c.count(), 1<<12), func(span parallel.Span) (t totals) {
		for b := span.Low; b < span.High; b++ {
			low, high := int(p.Offsets[b]), int(p.Offsets[b+1])
			if low < 0 || high <= low || high > len(p.Lengths) {
				return totals{err: fmt.Errorf("batch %d is empty or out of range", b)}
			}
			common, err := c.lessCommon(p.Samples[low:high], p.Lengths[low:high])
			if err != nil {
				return totals{err: err}
			}
			tokens, used := 0, c.used(p.Lengths[low:high])
			if p.Summary.SharedTokens > 0 {
				tokens, used = -common, used-common
			}
			for _, length := range p.Lengths[low:high] {
				tokens += int(length)
			}
			if used > c.MaxTokens || high-low > c.MaxSamples {
				return totals{err: fmt.Errorf("batch %d is over budget with %d tokens in %d samples", b, used, high-low)}
			}
			if longest := slices.Max(p.Lengths[low:high]); longest > limit {
				return totals{err: fmt.Errorf("batch %d has a sample of %d tokens, which is too long", b, longest)}
			}
			if !c.isFiller(b) {
				t.samples, t.tokens = t.samples+high-low, t.tokens+int64(tokens)
			}
		}
		return t
	}) {
		if part.err != nil {
			return part.err
		}
		sum.samples, sum.tokens = sum.samples+part.samples, sum.tokens+part.tokens
	}
	if s := p.Summary; sum.samples != s.Samples || sum.tokens != s.Tokens {
		return fmt.Errorf("it holds %d samples and %d tokens, but its summary says %d and %d", sum.samples, sum.tokens, s.Samples, s.Tokens)
	}
	return nil
}

// lessCommon returns the tokens that a batch need not compute, because of the common prefix.
func (c *checker) lessCommon(rows, lengths []int32) (int, error) {
	if c.Common == nil {
		return 0, nil
	}
	if slices.Min(rows) < 0 || int(slices.Max(rows)) >= len(c.Common) {
		return 0, fmt.Errorf("a row of %v does not exist, or has no common prefix", rows)
	}
	var sum, longest int
	for i, row := range rows {
		common := int(min(c.Common[row], lengths[i]))
		sum, longest = sum+common, max(longest, common)
	}
	return sum - longest, nil
}

// groups checks that each batch is made of whole groups.
func (c *checker) groups() error {
	if !c.grouped() {
		return nil
	}
	sizes := map[int32]int{}
	for row, length := range c.lengths {
		if length > 0 {
			sizes[c.label(int32(row))]++
		}
	}
	for b := range c.count() {
		for rows := c.rows(b); len(rows) > 0; {
			label := c.label(rows[0])
			group := rows[:min(sizes[label], len(rows))]
			stranger := func(row int32) bool { return c.label(row) != label }
			if len(group) < sizes[label] || slices.ContainsFunc(group, stranger) || !slices.IsSorted(group) {
				return fmt.Errorf("batch %d does not hold the group of row %d whole and in order", b, rows[0])
			}
			rows = rows[len(group):]
		}
	}
	return nil
}

// filler checks that there is filler only when no batch has anything to spare. With
// context parallelism that holds for each round by itself.
func (c *checker) filler() error {
	if len(c.plan.Filler) == 0 {
		return nil
	}
	for b := range c.count() {
		if c.ContextParallel && !slices.Contains(c.fillers[b-b%c.Ranks:][:c.Ranks], true) {
			continue
		}
		rows := c.rows(b)
		if slices.ContainsFunc(rows, func(row int32) bool { return c.label(row) != c.label(rows[0]) }) {
			return fmt.Errorf("it has filler, though batch %d has samples to spare", b)
		}
	}
	return nil
}

// order checks that under the given order each round follows the one before. A group stands
// where its first row does.
func (c *checker) order() error {
	if c.Order != OrderGiven {
		return nil
	}
	var stands map[int32]int32
	if c.Groups != nil {
		stands = map[int32]int32{}
		for row, label := range slices.Backward(c.Groups) {
			stands[label] = int32(row)
		}
	}
	before, latest := int64(-1), int64(-1)
	for b := range c.count() {
		if b%c.Ranks == 0 {
			before = latest
		}
		if c.isFiller(b) {
			continue
		}
		for i, row := range c.rows(b) {
			place := int64(row)<<32 + int64(c.start(c.plan.Offsets[b]+int32(i)))
			if stands != nil {
				place = int64(stands[c.Groups[row]]) << 32
			}
			if place < before {
				return fmt.Errorf("batch %d holds row %d out of order", b, row)
			}
			latest = max(latest, place)
		}
	}
	return nil
}
