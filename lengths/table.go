package lengths

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
)

// A Table holds one entry for each row of a dataset.
type Table struct {
	// Lengths are in tokens, and never negative.
	Lengths []int32
	// Groups are equal where the values of [Options.GroupColumn] are, and count from 0 in
	// the order of their first rows. They are nil without that option.
	Groups []int32
	// Sample holds the rows that [Options.Sample] asks for, in order. It is nil without that option,
	// and if any row has only a length, or adds up several columns.
	Sample []Row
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
	start int             // its first line or row in the file, from 0
	lines *rows.LineIndex // nil where places are rows
}

func (s span) place(offset int) string {
	if s.lines != nil {
		return fmt.Sprintf("%s:%d", s.name, s.start+offset+1)
	}
	return fmt.Sprintf("%s: row %d", s.name, s.start+offset)
}

// offsetOf returns how many lines or rows of the block lie before one of its rows.
func (s span) offsetOf(row int) int {
	if s.lines != nil {
		return s.lines.LineOf(row)
	}
	return row
}

// Locate says where a row came from: "train.jsonl:812" in a file of lines, which count
// from 1, and otherwise "train.parquet: row 811", counting from 0 within the file.
func (t *Table) Locate(row int) string {
	i := sort.Search(len(t.spans), func(i int) bool { return t.spans[i].row > row }) - 1
	if i < 0 || row >= len(t.Lengths) {
		return fmt.Sprintf("row %d", row)
	}
	s := t.spans[i]
	return s.place(s.offsetOf(row - s.row))
}

// assemble joins the files' blocks into a table, or returns the first fault among them.
func assemble(j *rows.Job, files []*rows.File, warnings []string) (*Table, error) {
	t := &Table{Warnings: warnings}
	var lengths, groups [][]int32
	var padding paddingCheck
	spans := make(map[*rows.Block]span)
	total, tokenized, warned := 0, 0, false
	for _, f := range files {
		s := span{row: total, name: f.Name()}
		for _, b := range f.Blocks {
			size := len(b.Lengths)
			if f.Lined {
				s.lines, size = new(b.Lines), b.Lines.Total
			}
			if b.Err != nil {
				return nil, s.explain(b.Err)
			}
			t.spans, spans[b], tokenized = append(t.spans, s), s, tokenized+b.Tokenized
			lengths, groups = append(lengths, b.Lengths), append(groups, b.Groups)
			padding.add(f, b)
			s.row, s.start = s.row+len(b.Lengths), s.start+size
		}
		if s.row > fault.MaxRows {
			return nil, s.explain(fault.ErrTooManyRows)
		}
		if s.row == total {
			f.Warnings = append(f.Warnings, "no rows")
		}
		if !warned && slices.ContainsFunc(f.Blocks, func(b *rows.Block) bool { return b.Packed }) {
			warned, f.Warnings = true, append(f.Warnings, "the rows have seq_lengths, so they are packed already, and each counts as one sample here; "+
				"PackedLoader takes them apart, so for its figures give the data before packing")
		}
		for _, w := range f.Warnings {
			t.Warnings = append(t.Warnings, f.Name()+": "+w)
		}
		t.Files, total = append(t.Files, f.Path), s.row
	}
	if total == 0 {
		return nil, noRows(files)
	}
	t.Warnings = append(t.Warnings, padding.warnings()...)
	t.Lengths = join(lengths, total)
	if j.GroupColumn != "" {
		t.Groups = join(groups, total)
		j.Groups.Renumber(t.Groups)
	}
	if tokenized == total {
		sample, err := collectSample(j.Sampled(), spans)
		if err != nil {
			return nil, err
		}
		t.Sample = sample
	}
	return t, nil
}

func (s span) explain(err error) error {
	if p, ok := errors.AsType[fault.Placed](err); ok {
		return fmt.Errorf("%s: %w", s.place(p.Offset), err)
	}
	return fmt.Errorf("%s: %w", s.name, err)
}

func noRows(files []*rows.File) error {
	err := fmt.Errorf("%s: no rows", files[0].Name())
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
