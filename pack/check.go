package pack

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// Check verifies that a plan keeps the promises of [NewPlan] for these lengths and options,
// and that its summary counts steps, samples and tokens truly. It does not judge quality.
func Check(lengths []int32, opts Options, plan *Plan) error {
	if err := opts.Validate(); err != nil {
		return err
	}
	c := checker{Options: opts.withDefaults(), plan: plan, lengths: lengths, longest: math.MaxInt}
	if c.TooLong == TooLongTruncate || plan.Starts != nil {
		c.longest = c.limit()
	}
	for _, check := range []func() error{c.shape, c.batches, c.groups, c.coverage, c.filler, c.order} {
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
	longest int // the most tokens that an entry serves

	firstPiece []int    // by row, if samples are split; otherwise a row is its own piece
	planned    []uint64 // a bit for each piece
	dropped    map[int32]bool
}

func (c *checker) count() int { return len(c.plan.Offsets) - 1 }

func (c *checker) rows(b int) []int32 { return c.plan.Samples[c.plan.Offsets[b]:c.plan.Offsets[b+1]] }

func (c *checker) isFiller(b int) bool {
	_, found := slices.BinarySearch(c.plan.Filler, int32(b))
	return found
}

func (c *checker) padded(length int) int {
	if c.Align == 1 {
		return length
	}
	return length + (c.Align-length%c.Align)%c.Align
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
	case p.Starts != nil && (len(p.Starts) != len(p.Samples) || c.TooLong != TooLongSplit):
		return errors.New("the starts do not belong to the samples")
	case len(p.Filler) != p.Summary.FillerBatches:
		return errors.New("the summary miscounts filler")
	case c.Groups != nil && len(c.Groups) != len(c.lengths):
		return errors.New("the group labels do not belong to the lengths")
	}
	for i, b := range p.Filler {
		if b < 0 || int(b) >= c.count() || i > 0 && b <= p.Filler[i-1] {
			return errors.New("the filler is not an ascending list of batches")
		}
	}
	for b := range c.count() {
		if p.Offsets[b+1] <= p.Offsets[b] {
			return fmt.Errorf("batch %d is empty", b)
		}
	}
	return nil
}

// batches checks each batch against the budget, and notes its pieces in c.planned.
func (c *checker) batches() error {
	pieces := len(c.lengths)
	if c.plan.Starts != nil {
		c.firstPiece = make([]int, len(c.lengths)+1)
		for row, l := range c.lengths {
			c.firstPiece[row+1] = c.firstPiece[row] + (max(int(l), 0)+c.limit()-1)/c.limit()
		}
		pieces = c.firstPiece[len(c.lengths)]
	}
	parts := parallel.Map(parallel.Split(c.count(), 1<<12), func(span parallel.Span) checkedSpan {
		part := checkedSpan{planned: make([]uint64, pieces/64+1)}
		part.err = part.check(c, span)
		return part
	})

	c.planned = parts[0].planned
	samples, distinct, tokens := 0, 0, int64(0)
	for _, part := range parts {
		if part.err != nil {
			return part.err
		}
		samples, tokens = samples+part.samples, tokens+part.tokens
		for i, word := range part.planned {
			c.planned[i] |= word
		}
	}
	for _, word := range c.planned {
		distinct += bits.OnesCount64(word)
	}
	if distinct != samples {
		return errors.New("a sample is planned twice")
	}
	if s := c.plan.Summary; samples != s.Samples || tokens != s.Tokens {
		return fmt.Errorf("it holds %d samples and %d tokens, but its summary says %d and %d", samples, tokens, s.Samples, s.Tokens)
	}
	return nil
}

type checkedSpan struct {
	planned []uint64
	samples int
	tokens  int64
	err     error
}

func (s *checkedSpan) check(c *checker, span parallel.Span) error {
	const ahead = 4096
	var lengths []int32 // of the entries from the open batch on
	buffer, end := make([]int32, ahead), c.plan.Offsets[span.High]
	for b := span.Low; b < span.High; b++ {
		// Lengths are fetched ahead in a loop of their own, where cache misses overlap.
		low, high := c.plan.Offsets[b], c.plan.Offsets[b+1]
		if len(lengths) < int(high-low) {
			rows := c.plan.Samples[low:][:min(end-low, max(high-low, ahead))]
			buffer = slices.Grow(buffer[:0], len(rows))
			lengths = buffer[:len(rows)]
			if i := fetch(lengths, c.lengths, rows); i < len(rows) {
				return fmt.Errorf("row %d does not exist", rows[i])
			}
		}
		if err := s.batch(c, b, lengths[:high-low]); err != nil {
			return err
		}
		lengths = lengths[high-low:]
	}
	return nil
}

// fetch copies the lengths of rows up to the first that does not exist, and counts them.
func fetch(to, lengths, rows []int32) int {
	for i, row := range rows {
		if uint(row) >= uint(len(lengths)) {
			return i
		}
		to[i] = lengths[row]
	}
	return len(rows)
}

func (s *checkedSpan) batch(c *checker, b int, lengths []int32) error {
	pieces, err := c.rows(b), error(nil)
	if c.plan.Starts != nil {
		if pieces, err = c.pieces(b, lengths); err != nil {
			return err
		}
	}
	tokens, used := 0, 0
	for i, length := range lengths {
		if length <= 0 {
			return fmt.Errorf("batch %d holds no token of row %d", b, c.rows(b)[i])
		}
		served := min(int(length), c.longest)
		tokens, used = tokens+served, used+c.padded(served)
	}
	if used > c.MaxTokens || len(lengths) > c.MaxSamples {
		return fmt.Errorf("batch %d is over budget with %d tokens in %d samples", b, used, len(lengths))
	}
	if len(c.plan.Filler) > 0 && c.isFiller(b) {
		return nil
	}
	s.samples, s.tokens = s.samples+len(lengths), s.tokens+int64(tokens)
	for _, piece := range pieces {
		s.planned[piece>>6] |= 1 << (piece & 63)
	}
	return nil
}

// pieces numbers the entries of a batch, and shortens their rows' lengths by where they start.
func (c *checker) pieces(b int, lengths []int32) ([]int32, error) {
	pieces := slices.Clone(c.rows(b))
	for i, row := range pieces {
		start := c.plan.Starts[int(c.plan.Offsets[b])+i]
		if start < 0 || int(start)%c.limit() != 0 {
			return nil, fmt.Errorf("batch %d cuts row %d at token %d", b, row, start)
		}
		lengths[i] -= start
		pieces[i] = int32(c.firstPiece[row] + int(start)/c.limit())
	}
	return pieces, nil
}

// label names a row's group, which without groups is the row alone.
func (c *checker) label(row int32) int32 {
	if c.Groups != nil {
		return c.Groups[row]
	}
	return row / int32(max(c.GroupSize, 1))
}

// groups checks that each group is in one batch whole or in none, and notes in c.dropped
// those that are too long.
func (c *checker) groups() error {
	if !c.grouped() {
		return nil
	}
	sizes, tokens := map[int32]int{}, map[int32]int{}
	c.dropped = map[int32]bool{}
	for row, l := range c.lengths {
		if label := c.label(int32(row)); l > 0 {
			sizes[label]++
			if tokens[label] += c.padded(int(l)); tokens[label] > c.MaxTokens {
				c.dropped[label] = true
			}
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

// coverage checks that no more is missing than the options allow and the summary admits.
func (c *checker) coverage() error {
	missing, first, limit := 0, 0, c.limit()
	for row := 0; row < len(c.lengths); row++ {
		low, high := row, row+1
		switch length := int(c.lengths[row]); {
		case c.firstPiece != nil:
			low, high = c.firstPiece[row], c.firstPiece[row+1]
		case row&63 == 0 && c.planned[row>>6] == math.MaxUint64:
			row += 63
			continue
		case length == 0, c.TooLong == TooLongDrop && (length > limit || c.dropped[c.label(int32(row))]):
			continue
		}
		for piece := low; piece < high; piece++ {
			if c.planned[piece>>6]&(1<<(piece&63)) == 0 {
				if missing++; missing == 1 {
					first = row
				}
			}
		}
	}
	if missing > 0 && !c.DropLast {
		return fmt.Errorf("row %d is lost", first)
	}
	if missing != c.plan.Summary.DropLastSamples {
		return fmt.Errorf("it leaves out %d samples, but its summary says %d", missing, c.plan.Summary.DropLastSamples)
	}
	return nil
}

// filler checks that there is filler only when no batch has anything to spare.
func (c *checker) filler() error {
	if len(c.plan.Filler) == 0 {
		return nil
	}
	for b := range c.count() {
		if rows := c.rows(b); c.label(rows[0]) != c.label(rows[len(rows)-1]) {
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
			place := int64(row) << 32
			if stands != nil {
				place = int64(stands[c.Groups[row]]) << 32
			} else if c.plan.Starts != nil {
				place += int64(c.plan.Starts[int(c.plan.Offsets[b])+i])
			}
			if place < before {
				return fmt.Errorf("batch %d holds row %d out of order", b, row)
			}
			latest = max(latest, place)
		}
	}
	return nil
}
