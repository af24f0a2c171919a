// Package csv reads delimited text.
package csv

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Read reads delimited text. It is serial: a quoted cell can hold line ends, so only a
// reader that has seen every quote knows where a row starts.
func Read(f *rows.File, in *source.Input) error {
	f.Lined = true
	h, err := findHeader(in.Head, f.Request)
	if err != nil {
		return err
	}
	in.Skip(h.offset)
	limit := &rowLimit{r: in.Stream}
	r := h.reader(limit)
	_, _ = r.Read() // the header again

	body := body{parser: rows.NewParser(f, h.layout), file: f, header: h, block: f.NewBlock()}
	for line := h.line; ; limit.used = 0 {
		record, err := r.Read()
		switch syntax, invalid := errors.AsType[*csv.ParseError](err); {
		case errors.Is(err, io.EOF):
			if body.isTotal {
				f.Warnings = []string{"the last row's length is the sum of the others; remove it if it is a total"}
			}
			return nil
		case invalid:
			line = h.line + syntax.StartLine - 1
			err = hint.With(fmt.Errorf("invalid CSV: %w", syntax.Err),
				"quote the cell and double the quotes within it; if the file was cut, copy it again")
		case err != nil:
			line, err = line+1, fault.OfRead(err)
		default:
			belowTitle, start := r.FieldPos(0)
			line = h.line + belowTitle - 1
			// A line of spaces is blank, while "" is how pandas writes a null in a lone column.
			if len(record) > 1 || isFilled(record[0]) || record[0] == "" && start == 1 {
				err = body.add(record, line)
			}
		}
		if err != nil {
			f.Fail(body.block, fault.At(line-body.start, err))
			return nil
		}
	}
}

func isFilled(cell string) bool { return strings.Trim(cell, source.Blanks+source.DOSEnd) != "" }

// body turns records into blocks of rows.
type body struct {
	parser  *rows.Parser
	file    *rows.File
	header  *header
	block   *rows.Block
	start   int // the block's first line
	scratch []byte

	count   int   // of rows
	sum     int64 // of their lengths
	isTotal bool  // the last row is the sum of the others
	empty   int   // the line of a record of empty cells since the last row, or 0
}

func (r *body) add(record []string, line int) error {
	if len(record) > 1 && !slices.ContainsFunc(record, isFilled) {
		r.empty = cmp.Or(r.empty, line+1)
		return nil
	}
	if r.empty > 0 {
		return hint.With(fmt.Errorf("this row follows one of empty cells, on line %d, which may be a sample or a gap", r.empty),
			"delete that line; load_dataset counts it, so skipping it here would shift every later row number")
	}
	if err := r.gather(record); err != nil {
		return err
	}
	const blockRows = 1 << 16
	if len(r.block.Lengths) == blockRows {
		r.block.Lines.Total = line - r.start
		r.block, r.start = r.file.NewBlock(), line
		r.block.Lengths = make([]int32, 0, blockRows)
	}
	row := len(r.block.Lengths)
	r.block.Lines.Note(row, line-r.start)
	if err := r.parser.Add(r.block, column.ParseCell); err != nil {
		return err
	}
	length := int64(r.block.Lengths[row])
	r.isTotal, r.sum, r.count = r.count >= 3 && length == r.sum, r.sum+length, r.count+1
	return nil
}

// gather parses the cells that the layout reads.
func (r *body) gather(record []string) error {
	names := r.header.names
	common := min(len(record), len(names))
	if slices.ContainsFunc(record[common:], isFilled) || slices.ContainsFunc(names[common:], isFilled) {
		return hint.With(fmt.Errorf("the header has %d cells and this row has %d", len(names), len(record)),
			"quote the cells that hold %q, and remove notes and cut rows", r.header.delimiter)
	}
	clear(r.parser.Values)
	r.scratch = r.scratch[:0]
	for i, name := range r.parser.Columns {
		if cell := slices.Index(names[:common], name); cell >= 0 {
			start := len(r.scratch)
			r.scratch = append(r.scratch, record[cell]...)
			var err error
			if r.parser.Values[i], err = parseValue(name, r.scratch[start:], i == r.parser.Group); err != nil {
				return err
			}
		}
	}
	return nil
}

// rowLimit fails a read that takes one row past the limit.
type rowLimit struct {
	r    io.Reader
	used int
}

func (l *rowLimit) Read(p []byte) (int, error) {
	if l.used > fault.MaxRowBytes {
		return 0, fault.ErrRowTooLarge
	}
	n, err := l.r.Read(p)
	l.used += n
	return n, err
}
