package lengths

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/hint"
)

// readJSONLines reads one JSON value a line.
func readJSONLines(f *file, in *input) error {
	f.lined = true
	var layout *layout
	for p, err := range pieces(in.stream, wholeLines) {
		if err != nil {
			return err
		}
		for number, text := 0, p.text; layout == nil && len(text) > 0; number++ {
			var line []byte
			if line, text = nextLine(text); len(line) > 0 {
				if layout, err = jsonLayout(line, f.Options); err != nil {
					return at(number, err)
				}
			}
		}
		rows := newRowParser(f, layout)
		err = f.spawn(func(b *block) error {
			return eachLine(p, b, func(line []byte) error {
				s := scanner{text: line}
				if err := rows.json(&s, b); err != nil || s.atEnd() {
					return err
				}
				return hint.With(fmt.Errorf("the line goes on after its row, with %s", excerpt(line[s.pos:])),
					"write one JSON value a line; cat joins two rows where a file lacks its last line end")
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// readJSONArray reads a JSON array with an item for each row.
func readJSONArray(f *file, in *input) error {
	s := scanner{text: in.head}
	if !s.take('[') {
		return s.unexpected("[")
	}
	in.skip(s.pos)
	var layout *layout
	for p, err := range pieces(in.stream, wholeItems) {
		if err != nil {
			return err
		}
		if layout == nil {
			if s := (scanner{text: p.text}); s.take(']') {
				return afterArray(&s)
			}
			if layout, err = jsonLayout(p.text, f.Options); err != nil {
				return at(0, err)
			}
		}
		rows := newRowParser(f, layout)
		if err := f.spawn(func(b *block) error { return eachItem(p, b, rows) }); err != nil {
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
			if depth--; depth < 0 && len(bytes.TrimLeft(text[i+1:], blanks)) > 0 {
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
func eachItem(p piece, b *block, rows *rowParser) error {
	defer p.release()
	scratch := scratchLengths.Get().(*[]int32)
	b.lengths = (*scratch)[:0]
	defer func() {
		*scratch, b.lengths = b.lengths, slices.Clone(b.lengths)
		scratchLengths.Put(scratch)
	}()

	s := scanner{text: p.text}
	for p.last || !s.atEnd() {
		row := len(b.lengths)
		if err := rows.json(&s, b); err != nil {
			return at(row, err)
		}
		if s.take(']') {
			break
		}
		if !s.take(',') {
			return at(row, s.unexpected("a comma or ]"))
		}
	}
	return afterArray(&s)
}

func afterArray(s *scanner) error {
	if s.atEnd() {
		return nil
	}
	return hint.With(fmt.Errorf("the file goes on after its JSON array, with %s", excerpt(s.text[s.pos:])),
		"give each array a file of its own; name the file .jsonl if each line is a row")
}

// jsonLayout selects the columns from the row that starts text.
func jsonLayout(text []byte, opts Options) (*layout, error) {
	s := scanner{text: text}
	if s.peek() != '{' {
		v, err := s.value(0)
		if err != nil {
			return nil, err
		}
		return &layout{bare: v.content}, opts.bare()
	}
	var columns []string
	err := s.object(func(key []byte) error {
		columns = append(columns, string(unquote(key)))
		return s.skipValue(1)
	})
	if err != nil {
		return nil, err
	}
	sel, err := selectColumns(columns, opts)
	return newLayout(sel), err
}

// json adds the row at the scanner to a block.
func (r *rowParser) json(s *scanner, b *block) error {
	if r.bare != "" {
		return r.bareJSON(s, b)
	}
	if s.peek() != '{' {
		return s.unexpected("an object, like the first row")
	}
	clear(r.values)
	err := s.object(func(key []byte) error {
		v, err := s.value(1)
		key = unquote(key)
		if i := slices.IndexFunc(r.columns, func(c string) bool { return c == string(key) }); i >= 0 && err == nil {
			if r.values[i].content != "" {
				return errTwice(r.columns[i])
			}
			r.values[i] = v
		}
		return err
	})
	if err != nil {
		return err
	}
	if r.group >= 0 && r.values[r.group].content == aText {
		r.values[r.group].text = unquote(r.values[r.group].text)
	}
	return r.add(b, parseNumber)
}

// bareJSON adds a row that is itself a length or a list of tokens.
func (r *rowParser) bareJSON(s *scanner, b *block) error {
	v, err := s.value(0)
	var length int32
	switch {
	case err != nil:
	case v.content != aNumber && v.content != aList:
		err = holds("", v.content)
	case v.content != r.bare:
		err = hint.With(errors.New("some rows are lengths and some are lists"), "write all rows alike")
	case v.content == aNumber:
		length, err = parseNumber(v.text)
	default:
		length, b.unmasked = int32(v.tally.items), true
	}
	b.lengths = append(b.lengths, length)
	return err
}
