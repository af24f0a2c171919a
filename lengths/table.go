package lengths

import (
	"errors"
	"fmt"
	"sort"

	"github.com/lockstep/lockstep/internal/hint"
)

// A Table holds one entry for each row of a data set.
type Table struct {
	// Lengths are in tokens, and never negative.
	Lengths []int32
	// Groups are equal where the values of [Options.GroupColumn] are, and count from 0 in
	// the order of their first rows. They are nil without that option.
	Groups []int32
	// Warnings name what was read but may not be what was meant.
	Warnings []string
	// Files are the data files that were read, in order.
	Files []string

	spans []span
}

// A span ties a block's rows to their place in a file.
type span struct {
	row   int // the block's first row in the table
	name  string
	start int        // its first line or row in the file, from 0
	lines *lineIndex // nil where places are rows
}

func (s span) place(offset int) string {
	if s.lines != nil {
		return fmt.Sprintf("%s:%d", s.name, s.start+offset+1)
	}
	return fmt.Sprintf("%s: row %d", s.name, s.start+offset)
}

// Locate says where a row came from: "train.jsonl:812" in a file of lines, which count
// from 1, and otherwise "train.parquet: row 811", counting from 0 within the file.
func (t *Table) Locate(row int) string {
	i := sort.Search(len(t.spans), func(i int) bool { return t.spans[i].row > row }) - 1
	if i < 0 || row >= len(t.Lengths) {
		return fmt.Sprintf("row %d", row)
	}
	s := t.spans[i]
	if s.lines != nil {
		return s.place(s.lines.lineOf(row - s.row))
	}
	return s.place(row - s.row)
}

// assemble joins the files' blocks into a table, or returns the first fault among them.
func (j *job) assemble(files []*file, warnings []string) (*Table, error) {
	t := &Table{Warnings: warnings}
	var lengths, groups [][]int32
	var padding paddingCheck
	rows := 0
	for _, f := range files {
		s := span{row: rows, name: f.name()}
		for _, b := range f.blocks {
			size := len(b.lengths)
			if f.lined {
				s.lines, size = new(b.lines), b.lines.total
			}
			if b.err != nil {
				return nil, s.explain(b.err)
			}
			t.spans = append(t.spans, s)
			lengths, groups = append(lengths, b.lengths), append(groups, b.groups)
			padding.add(f, b)
			s.row, s.start = s.row+len(b.lengths), s.start+size
		}
		if s.row > maxRows {
			return nil, s.explain(errTooManyRows)
		}
		if s.row == rows {
			f.warnings = append(f.warnings, "no rows")
		}
		for _, w := range f.warnings {
			t.Warnings = append(t.Warnings, f.name()+": "+w)
		}
		t.Files, rows = append(t.Files, f.path), s.row
	}
	if rows == 0 {
		return nil, noRows(files)
	}
	t.Warnings = append(t.Warnings, padding.warnings()...)
	t.Lengths = join(lengths, rows)
	if j.GroupColumn != "" {
		t.Groups = join(groups, rows)
		j.groups.renumber(t.Groups)
	}
	return t, nil
}

func (s span) explain(err error) error {
	if p, ok := errors.AsType[placed](err); ok {
		return fmt.Errorf("%s: %w", s.place(p.offset), err)
	}
	return fmt.Errorf("%s: %w", s.name, err)
}

func noRows(files []*file) error {
	err := fmt.Errorf("%s: no rows", files[0].name())
	if len(files) > 1 {
		err = fmt.Errorf("%w, nor in any of the other %d files", err, len(files)-1)
	}
	return hint.With(err, "check the step that wrote the data")
}

// join concatenates parts. Those that already lie end to end in one slice stay in place.
func join(parts [][]int32, total int) []int32 {
	whole := parts[0][:0]
	if cap(whole) < total {
		whole = make([]int32, total)[:0]
	}
	for _, part := range parts {
		n := len(whole)
		if whole = whole[:n+len(part)]; len(part) > 0 && &whole[n] != &part[0] {
			copy(whole[n:], part)
		}
	}
	return whole
}

// A paddingCheck looks for padding that no mask declares. Padding to a fixed size, or to
// the longest row of each batch, leaves nearly every row as long as the one before it.
type paddingCheck struct {
	first         *file
	rows, repeats int
	last          int32
}

func (c *paddingCheck) add(f *file, b *block) {
	if !b.unmasked {
		return
	}
	if c.first == nil {
		c.first, c.last = f, -1
	}
	for _, length := range b.lengths {
		if length == c.last {
			c.repeats++
		}
		c.last = length
	}
	c.rows += len(b.lengths)
}

func (c *paddingCheck) warnings() []string {
	if c.rows < 3 || 5*c.repeats < 4*(c.rows-1) {
		return nil
	}
	finding := fmt.Sprintf("%d of %d rows are as long as the row before", c.repeats, c.rows)
	if c.repeats == c.rows-1 {
		finding = fmt.Sprintf("all %d rows have %d tokens", c.rows, c.last)
	}
	return []string{fmt.Sprintf("%s: %s, and there is no attention mask; if they are padded, "+
		"the padding is counted: tokenize without it, or keep attention_mask", c.first.name(), finding)}
}
