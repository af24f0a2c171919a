package csv

import (
	"bytes"
	"encoding/csv"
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

// A header is the line that names the columns, and what it says about the rows below.
type header struct {
	offset    int // in bytes
	line      int // from 0
	delimiter rune
	names     []string
	layout    *rows.Layout
}

func (h *header) reader(text io.Reader) *csv.Reader {
	r := csv.NewReader(text)
	r.Comma, r.FieldsPerRecord, r.ReuseRecord = h.delimiter, -1, true
	r.TrimLeadingSpace = h.delimiter != '\t' // to the package, a tab is a space
	return r
}

// findHeader looks among the first lines, and under each delimiter, for one that names the
// columns to read. A title can do that by chance, so a line with a row below it wins.
func findHeader(head []byte, opts column.Request) (*header, error) {
	const maxTitleLines = 50
	var first *header
	var failure error
	widest, offset := 0, 0
	for line := 0; line <= maxTitleLines && offset < len(head); line++ {
		text, _, _ := bytes.Cut(head[offset:], []byte("\n"))
		h := splitHeader(text)
		h.offset, h.line = offset, line
		offset += len(text) + 1
		if widest > 1 && slices.ContainsFunc(h.names, isCountable) && len(h.names) == widest {
			break // the rows have begun, and a word in one of them is no header
		}

		sel, err := column.Select(h.names, opts)
		if len(h.names) > widest {
			widest, failure = len(h.names), fault.At(line, err)
		}
		if err != nil {
			continue
		}
		if h.layout = rows.NewLayout(sel); h.fitsRow(head[min(offset, len(head)):]) {
			return h, nil
		} else if first == nil {
			first = h
		}
	}
	if first != nil {
		return first, nil
	}
	text, _ := source.FirstLine(head)
	if failure == nil || strings.Trim(string(text), "0123456789,.; \t-") == "" {
		return nil, hint.With(fmt.Errorf("the first row, %s, is neither a header nor one length", fault.Excerpt(text)),
			"write one length a line as bare digits, or add a header that names a column \"length\"")
	}
	return nil, failure
}

// splitHeader splits a line by the delimiter that gives the most names.
func splitHeader(line []byte) *header {
	best := &header{delimiter: ','}
	for _, delimiter := range ",\t;|" {
		h := &header{delimiter: delimiter}
		h.names, _ = h.reader(bytes.NewReader(line)).Read()
		if len(h.names) > len(best.names) {
			best = h
		}
	}
	return best
}

// fitsRow reports whether text starts with a row that has a number or a list to read.
func (h *header) fitsRow(text []byte) bool {
	r := h.reader(bytes.NewReader(text))
	record, err := r.Read()
	for err == nil && !slices.ContainsFunc(record, isFilled) {
		record, err = r.Read()
	}
	cell := slices.Index(h.names, h.layout.Terms[0].Name)
	if err != nil || len(record) != len(h.names) {
		return false
	}
	return isCountable(record[cell])
}

func isCountable(cell string) bool {
	return strings.HasPrefix(cell, "[") || column.IsNumber([]byte(cell))
}
