package pack

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// These checks are for plans in which an entry need not be a whole sample, or a batch need not
// hold a whole group.

func (c *checker) shared(row int32) int32 {
	if c.Shared == nil {
		return 0
	}
	return c.Shared[row]
}

// An entry is the tokens from start to stop of a row, in some batch.
type entry struct{ row, start, stop, batch int32 }

func (c *checker) appendEntries(entries []entry, b int) []entry {
	for i := c.plan.Offsets[b]; i < c.plan.Offsets[b+1]; i++ {
		entries = append(entries, entry{c.plan.Samples[i], c.start(i), c.start(i) + c.plan.Lengths[i], int32(b)})
	}
	return entries
}

// origin returns the token of its row at which an entry's sample begins.
func (c *checker) origin(e entry) int32 {
	if c.TooLong != TooLongSplit {
		return 0
	}
	return e.start / c.limit() * c.limit()
}

func (c *checker) sameSample(a, b entry) bool { return a.row == b.row && c.origin(a) == c.origin(b) }

// entries checks that every batch has entries, and that each lies within a row.
func (c *checker) entries() error {
	p := c.plan
	for b := range c.count() {
		if p.Offsets[b+1] <= p.Offsets[b] {
			return fmt.Errorf("batch %d is empty or out of range", b)
		}
	}
	for i, row := range p.Samples {
		if row < 0 || int(row) >= len(c.lengths) {
			return fmt.Errorf("row %d does not exist", row)
		}
		if start := c.start(int32(i)); start < 0 || p.Lengths[i] < 0 || int(start)+int(p.Lengths[i]) > int(c.lengths[row]) {
			return fmt.Errorf("row %d does not have %d tokens from token %d on", row, p.Lengths[i], start)
		}
	}
	return nil
}

// batches checks each batch's budget, and that the entries of a group, or of a sample, are adjacent
// and ascending.
func (c *checker) batches() error {
	var entries []entry
	seen := map[int32]bool{}
	for b := range c.count() {
		entries = c.appendEntries(entries[:0], b)
		clear(seen)
		samples := 0
		for i, e := range entries {
			before := entries[max(i-1, 0)]
			if i == 0 || !c.sameSample(before, e) {
				samples++
			} else if e.start <= before.stop {
				return fmt.Errorf("batch %d has pieces of row %d that touch or are out of order", b, e.row)
			}
			if label := c.label(e.row); c.grouped() {
				if seen[label] && (c.label(before.row) != label || before.row > e.row) {
					return fmt.Errorf("batch %d does not hold the group of row %d together and in order", b, e.row)
				}
				seen[label] = true
			}
		}
		switch used := c.used(c.plan.Lengths[c.plan.Offsets[b]:c.plan.Offsets[b+1]]); {
		case used == 0:
			return fmt.Errorf("batch %d computes no token", b)
		case used > c.MaxTokens || samples > c.MaxSamples:
			return fmt.Errorf("batch %d is over budget with %d tokens in %d samples", b, used, samples)
		}
	}
	return nil
}

// samples checks that each sample that the dataset calls for is planned once, whole within one
// scope, and that the summary counts them truly.
func (c *checker) samples() error {
	l := newLedger(c)
	var entries []entry
	for low := 0; low < c.count(); low += c.scope() {
		entries = entries[:0]
		for b := low; b < low+c.scope(); b++ {
			if !c.isFiller(b) {
				entries = c.appendEntries(entries, b)
			} else if err := l.filler(c.appendEntries(nil, b)); err != nil {
				return err
			}
		}
		if err := l.record(entries); err != nil {
			return err
		}
	}
	return l.settle()
}

// A ledger records the samples of a plan.
type ledger struct {
	*checker
	demand   demand
	first    []int   // the number of each row's first sample; a row has several if it is split
	scopeOf  []int32 // by sample: the scope that it is planned in, counting from 1
	previous []int32 // by row: the previous row of its group that has tokens, or none
	scopes   int32
	sum      Summary
}

func newLedger(c *checker) *ledger {
	l := &ledger{checker: c, demand: demand{c.lengths, c.limit(), c.TooLong, c.droppedRows()}}
	l.first, l.previous = make([]int, len(c.lengths)+1), slices.Repeat([]int32{none}, len(c.lengths))
	latest := map[int32]int32{}
	for row, length := range c.lengths {
		l.first[row+1] = l.first[row] + l.demand.pieces(row)
		if label := c.label(int32(row)); c.grouped() && length > 0 {
			if before, ok := latest[label]; ok {
				l.previous[row] = before
			}
			latest[label] = int32(row)
		}
	}
	l.scopeOf = make([]int32, l.first[len(c.lengths)])
	return l
}

// filler checks that a batch of filler needs no token from outside itself.
func (l *ledger) filler(entries []entry) error {
	for i, e := range entries {
		continues := i > 0 && e.start == l.shared(e.row) && entries[i-1].row == l.previous[e.row] && entries[i-1].stop >= e.start
		if e.start != l.origin(e) && !continues {
			return fmt.Errorf("the filler in batch %d lacks the first tokens of row %d", e.batch, e.row)
		}
	}
	return nil
}

// record takes in the entries of one scope.
func (l *ledger) record(entries []entry) error {
	l.scopes++
	slices.SortFunc(entries, func(a, b entry) int { return int(cmp.Or(a.row-b.row, a.start-b.start, a.stop-b.stop)) })
	for len(entries) > 0 {
		n := 1
		for n < len(entries) && l.sameSample(entries[0], entries[n]) {
			n++
		}
		if err := l.recordSample(entries[:n]); err != nil {
			return err
		}
		entries = entries[n:]
	}
	return nil
}

func (l *ledger) recordSample(pieces []entry) error {
	row, start, stop := pieces[0].row, pieces[0].start, pieces[len(pieces)-1].stop
	origin := l.origin(pieces[0])
	sample := l.first[row] + int(origin/l.demand.limit)
	switch {
	case sample >= l.first[row+1]:
		return fmt.Errorf("row %d has no piece to plan at token %d", row, start)
	case l.scopeOf[sample] != 0:
		return fmt.Errorf("row %d is planned twice", row)
	case stop-origin != l.demand.length(int(row), origin) || stop-origin > l.demand.limit:
		return fmt.Errorf("row %d ends at token %d in batch %d", row, stop, pieces[len(pieces)-1].batch)
	case start-origin != l.shared(row) && (start != 0 || !l.DivideGroups):
		return fmt.Errorf("row %d begins at token %d in batch %d", row, start, pieces[0].batch)
	case start > origin && l.scopeOfRow(l.previous[row]) != l.scopes:
		return fmt.Errorf("row %d is apart from the row whose prefix it shares", row)
	}
	for i, piece := range pieces[1:] {
		if before := pieces[i]; piece.start != before.stop || before.start == before.stop || piece.start == piece.stop {
			return fmt.Errorf("the pieces of row %d do not join at token %d", row, before.stop)
		}
	}
	l.scopeOf[sample] = l.scopes
	l.sum.Samples++
	l.sum.Tokens += int64(stop - start)
	l.sum.SharedTokens += int64(start - origin)
	l.sum.CutSamples += min(len(pieces)-1, 1)
	return nil
}

// scopeOfRow returns the scope of a row of a group, or 0 if it is not planned.
func (l *ledger) scopeOfRow(row int32) int32 {
	if row == none || l.first[row] == l.first[row+1] {
		return 0
	}
	return l.scopeOf[l.first[row]]
}

// settle checks what can be known only after the last scope.
func (l *ledger) settle() error {
	for row, before := range l.previous {
		for _, scope := range l.scopeOf[l.first[row]:l.first[row+1]] {
			if scope == 0 && !l.DropLast {
				return fmt.Errorf("row %d is lost", row)
			}
			if before != none && !l.DivideGroups && scope != l.scopeOfRow(before) {
				return fmt.Errorf("the group of row %d is divided", row)
			}
		}
	}
	switch s, sum := l.plan.Summary, l.sum; {
	case sum.Samples != s.Samples || sum.Tokens != s.Tokens:
		return fmt.Errorf("it holds %d samples and %d tokens, but its summary says %d and %d", sum.Samples, sum.Tokens, s.Samples, s.Tokens)
	case sum.SharedTokens != s.SharedTokens || sum.CutSamples != s.CutSamples:
		return fmt.Errorf("it shares %d tokens and cuts %d samples, but its summary says %d and %d", sum.SharedTokens, sum.CutSamples, s.SharedTokens, s.CutSamples)
	case len(l.scopeOf)-sum.Samples != s.DropLastSamples:
		return errors.New("the summary miscounts what is left out")
	}
	return nil
}
