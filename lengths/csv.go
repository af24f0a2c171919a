package lengths

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// readCSV reads delimited text. It is serial: a quoted cell can hold line ends, so only a
// reader that has seen every quote knows where a row starts.
func readCSV(f *file, in *input) error {
	f.lined = true
	h, err := findHeader(in.head, f.Options)
	if err != nil {
		return err
	}
	in.skip(h.offset)
	limit := &rowLimit{r: in.stream}
	r := h.reader(limit)
	_, _ = r.Read() // the header again

	rows := csvRows{rowParser: newRowParser(f, h.layout), file: f, header: h, block: f.newBlock()}
	for line := h.line; ; limit.used = 0 {
		record, err := r.Read()
		switch syntax, invalid := errors.AsType[*csv.ParseError](err); {
		case errors.Is(err, io.EOF):
			f.warnings = rows.warnings()
			return nil
		case invalid:
			line = h.line + syntax.StartLine - 1
			err = hint.With(fmt.Errorf("invalid CSV: %w", syntax.Err),
				"quote the cell and double the quotes within it; if the file was cut, copy it again")
		case err != nil:
			line, err = line+1, readFailure(err)
		default:
			belowTitle, column := r.FieldPos(0)
			line = h.line + belowTitle - 1
			// A line of spaces is blank, while "" is how pandas writes a null in a lone column.
			if len(record) > 1 || isFilled(record[0]) || record[0] == "" && column == 1 {
				err = rows.add(record, line)
			}
		}
		if err != nil {
			f.fail(rows.block, at(line-rows.start, err))
			return nil
		}
	}
}

func isFilled(cell string) bool { return strings.Trim(cell, blanks+dosEnd) != "" }

// csvRows turns records into blocks of rows.
type csvRows struct {
	*rowParser
	file    *file
	header  *csvHeader
	block   *block
	start   int // the block's first line
	scratch []byte

	count   int   // of rows
	sum     int64 // of their lengths
	isTotal bool  // the last row is the sum of the others
	empty   int   // records of empty cells since the last row
	skipped int   // and before it
}

func (r *csvRows) add(record []string, line int) error {
	if len(record) > 1 && !slices.ContainsFunc(record, isFilled) {
		r.empty++
		return nil
	}
	if err := r.gather(record); err != nil {
		return err
	}
	const blockRows = 1 << 16
	if len(r.block.lengths) == blockRows {
		r.block.lines.total = line - r.start
		r.block, r.start = r.file.newBlock(), line
		r.block.lengths = make([]int32, 0, blockRows)
	}
	row := len(r.block.lengths)
	r.block.lines.note(row, line-r.start)
	if err := r.rowParser.add(r.block, parseCell); err != nil {
		return err
	}
	length := int64(r.block.lengths[row])
	r.isTotal, r.sum, r.count = r.count >= 3 && length == r.sum, r.sum+length, r.count+1
	r.skipped, r.empty = r.skipped+r.empty, 0
	return nil
}

// gather parses the cells that the layout reads.
func (r *csvRows) gather(record []string) error {
	names := r.header.names
	common := min(len(record), len(names))
	if slices.ContainsFunc(record[common:], isFilled) || slices.ContainsFunc(names[common:], isFilled) {
		return hint.With(fmt.Errorf("the header has %d cells and this row has %d", len(names), len(record)),
			"quote the cells that hold %q, and remove notes and cut rows", r.header.delimiter)
	}
	clear(r.values)
	r.scratch = r.scratch[:0]
	for i, column := range r.columns {
		if cell := slices.Index(names[:common], column); cell >= 0 {
			start := len(r.scratch)
			r.scratch = append(r.scratch, record[cell]...)
			var err error
			if r.values[i], err = parseValue(column, r.scratch[start:], i == r.group); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *csvRows) warnings() (warnings []string) {
	if r.skipped > 0 {
		warnings = append(warnings, fmt.Sprintf(
			"skipped %d rows of empty cells; load_dataset keeps them, so its row numbers differ", r.skipped))
	}
	if r.isTotal {
		warnings = append(warnings, "the last row's length is the sum of the others; remove it if it is a total")
	}
	return warnings
}

// rowLimit fails a read that takes one row past the limit.
type rowLimit struct {
	r    io.Reader
	used int
}

func (l *rowLimit) Read(p []byte) (int, error) {
	if l.used > maxRowBytes {
		return 0, errRowTooLarge
	}
	n, err := l.r.Read(p)
	l.used += n
	return n, err
}
