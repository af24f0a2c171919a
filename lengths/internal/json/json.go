// Package json reads JSON Lines and JSON arrays.
package json

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// ReadLines reads one JSON value a line.
func ReadLines(f *rows.File, in *source.Input) error {
	f.Lined = true
	var layout *rows.Layout
	for p, err := range source.Pieces(in.Stream, source.WholeLines) {
		if err != nil {
			return err
		}
		for number, text := 0, p.Text; layout == nil && len(text) > 0; number++ {
			var line []byte
			if line, text = source.NextLine(text); len(line) > 0 {
				if layout, err = jsonLayout(line, f.Request); err != nil {
					return fault.At(number, err)
				}
			}
		}
		parser := rows.NewParser(f, layout)
		err = f.Spawn(func(b *rows.Block) error {
			return rows.EachLine(p, b, func(line []byte) error {
				s := scanner{text: line}
				if err := addRow(parser, &s, b); err != nil || s.atEnd() {
					return err
				}
				return hint.With(fmt.Errorf("the line goes on after its row, with %s", fault.Excerpt(line[s.pos:])),
					"write one JSON value a line; cat joins two rows where a file lacks its last line end")
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// ReadArray reads a JSON array with an item for each row.
func ReadArray(f *rows.File, in *source.Input) error {
	s := scanner{text: in.Head}
	if !s.take('[') {
		return s.unexpected("[")
	}
	in.Skip(s.pos)
	var layout *rows.Layout
	for p, err := range source.Pieces(in.Stream, wholeItems) {
		if err != nil {
			return err
		}
		if layout == nil {
			if s := (scanner{text: p.Text}); s.take(']') {
				return afterArray(&s)
			}
			if layout, err = jsonLayout(p.Text, f.Request); err != nil {
				return fault.At(0, err)
			}
		}
		parser := rows.NewParser(f, layout)
		if err := f.Spawn(func(b *rows.Block) error { return eachItem(p, b, parser) }); err != nil {
			return err
		}
	}
	return nil
}

// wholeItems finds the last comma between items, in text that starts within the array.
// It checks nothing: the scanner meets every byte afterwards.
func wholeItems(text []byte) (end int) {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case ',':
			if depth == 0 {
				end = i + 1
			}
		case '"':
			for i++; i < len(text) && text[i] != '"'; i += 1 + plainBytes(text[min(i+1, len(text)):]) {
				if text[i] == '\\' {
					i++
				}
			}
		case '[', '{':
			depth++
			i += flatWords(text[i+1:])
		case ']', '}':
			if depth--; depth < 0 && len(bytes.TrimLeft(text[i+1:], source.Blanks)) > 0 {
				return len(text) // for the scanner to refuse
			}
		}
	}
	return end
}

// scratchLengths hold a block's rows until their number is known. Growing a new slice for
// each block would leave more garbage than there are lengths.
var scratchLengths = sync.Pool{New: func() any { return new([]int32) }}

// eachItem fills a block from a piece of an array.
func eachItem(p source.Piece, b *rows.Block, parser *rows.Parser) error {
	defer p.Release()
	scratch := scratchLengths.Get().(*[]int32)
	b.Lengths = (*scratch)[:0]
	defer func() {
		*scratch, b.Lengths = b.Lengths, slices.Clone(b.Lengths)
		scratchLengths.Put(scratch)
	}()

	s := scanner{text: p.Text}
	for p.Last || !s.atEnd() {
		row := len(b.Lengths)
		if err := addRow(parser, &s, b); err != nil {
			return fault.At(row, err)
		}
		if s.take(']') {
			break
		}
		if !s.take(',') {
			return fault.At(row, s.unexpected("a comma or ]"))
		}
	}
	return afterArray(&s)
}

func afterArray(s *scanner) error {
	if s.atEnd() {
		return nil
	}
	return hint.With(fmt.Errorf("the file goes on after its JSON array, with %s", fault.Excerpt(s.text[s.pos:])),
		"give each array a file of its own; name the file .jsonl if each line is a row")
}

// jsonLayout selects the columns from the row that starts text.
func jsonLayout(text []byte, opts column.Request) (*rows.Layout, error) {
	s := scanner{text: text}
	if s.peek() != '{' {
		v, err := s.value(0)
		if err != nil {
			return nil, err
		}
		layout := rows.NewLayout(opts.BareTokens())
		layout.Bare = v.Content
		return layout, opts.Bare()
	}
	var columns []string
	err := s.object(func(key []byte) error {
		columns = append(columns, string(unquote(key)))
		return s.skipValue(1)
	})
	if err != nil {
		return nil, err
	}
	sel, err := column.Select(columns, opts)
	return rows.NewLayout(sel), err
}

// addRow adds the row at the scanner to a block.
func addRow(r *rows.Parser, s *scanner, b *rows.Block) error {
	if r.Bare != "" {
		return addBareRow(r, s, b)
	}
	if s.peek() != '{' {
		return s.unexpected("an object, like the first row")
	}
	clear(r.Values)
	err := s.object(func(key []byte) error {
		v, err := s.value(1)
		key = unquote(key)
		if i := slices.IndexFunc(r.Columns, func(c string) bool { return c == string(key) }); i >= 0 && err == nil {
			if r.Values[i].Content != "" {
				return column.ErrTwice(r.Columns[i])
			}
			r.Values[i] = v
		}
		return err
	})
	if err != nil {
		return err
	}
	if r.Group >= 0 && r.Values[r.Group].Content == column.Text {
		r.Values[r.Group].Text = unquote(r.Values[r.Group].Text)
	}
	return r.Add(b, column.ParseNumber)
}

// addBareRow adds a row that is itself a length or a list of tokens.
func addBareRow(r *rows.Parser, s *scanner, b *rows.Block) error {
	v, err := s.value(0)
	var length int32
	switch {
	case err != nil:
	case v.Content != column.Number && v.Content != column.List:
		err = column.Holds("", v.Content)
	case v.Content != r.Bare:
		err = hint.With(errors.New("some rows are lengths and some are lists"), "write all rows alike")
	case v.Content == column.Number:
		length, err = column.ParseNumber(v.Text)
	default:
		r.Values[0] = v
		return r.Add(b, column.ParseNumber)
	}
	b.Lengths = append(b.Lengths, length)
	return err
}
