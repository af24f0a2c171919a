package json

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// A scanner checks JSON and counts the items of lists in one pass, decoding nothing.
//
// It follows RFC 8259, except that it allows the NaN and Infinity that Python writes, and
// leaves the encoding of strings unchecked. Counting commas alone would be faster, but
// would miss the cut and joined rows that shift every later row number.
type scanner struct {
	text []byte
	pos  int
}

var (
	errUnfinished = hint.With(errors.New("the JSON ends in the middle of a row"),
		"if the file was cut, copy it again; if rows are spread over lines, rewrite it with jq -c")
	errTooDeep = hint.With(fmt.Errorf("JSON nested more than %d levels deep", fault.MaxNesting),
		"flatten or remove that field")
)

// unexpected reports that the text at the scanner is not what the grammar wants.
func (s *scanner) unexpected(want string) error {
	if s.pos >= len(s.text) {
		return errUnfinished
	}
	return hint.With(fmt.Errorf("invalid JSON: expected %s, found %s", want, fault.Excerpt(s.text[s.pos:])),
		"correct the row, or write the file again with a JSON library")
}

// peek moves past blanks and returns the next byte, or 0 at the end.
func (s *scanner) peek() byte {
	for ; s.pos < len(s.text); s.pos++ {
		if c := s.text[s.pos]; c != ' ' && c != '\n' && c != '\r' && c != '\t' {
			return c
		}
	}
	return 0
}

func (s *scanner) atEnd() bool { return s.peek() == 0 && s.pos == len(s.text) }

// take moves past c if it is next, blanks aside.
func (s *scanner) take(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.pos++
	return true
}

// takeWord moves past word if it is at the scanner.
func (s *scanner) takeWord(word string) bool {
	if len(s.text)-s.pos < len(word) || string(s.text[s.pos:s.pos+len(word)]) != word {
		return false
	}
	s.pos += len(word)
	return true
}

func (s *scanner) skipValue(depth int) error {
	_, err := s.value(depth)
	return err
}

// value scans a value that lies within depth others.
func (s *scanner) value(depth int) (v column.Value, err error) {
	c := s.peek()
	start := s.pos
	switch {
	case (c == '[' || c == '{') && depth >= fault.MaxNesting:
		err = errTooDeep
	case c == '[':
		v.Content, v.Tally, err = s.list(depth + 1)
	case c == '{':
		v.Content, err = column.Record, s.object(func([]byte) error { return s.skipValue(depth + 1) })
	case c == '"':
		v.Content, err = column.Text, s.string()
	case column.IsDigit(c):
		v.Content, err = column.Number, s.number()
	case s.takeWord("null"):
		v.Content = column.Null
	case s.takeWord("true"), s.takeWord("false"):
		v.Content = column.Boolean
	case s.takeWord("NaN"), s.takeWord("Infinity"), s.takeWord("-Infinity"):
		v.Content = column.Number
	case c == '-':
		v.Content, err = column.Number, s.number()
	default:
		err = s.unexpected("a value")
	}
	v.Text = s.text[start:s.pos]
	return v, err
}

// object scans the object at the scanner. member must scan the value of each key.
func (s *scanner) object(member func(key []byte) error) error {
	s.pos++
	if s.take('}') {
		return nil
	}
	for {
		if s.peek() != '"' {
			return s.unexpected("a key in double quotes")
		}
		start := s.pos
		if err := s.string(); err != nil {
			return err
		}
		key := s.text[start:s.pos]
		if !s.take(':') {
			return s.unexpected("a colon")
		}
		if err := member(key); err != nil {
			return err
		}
		if s.take('}') {
			return nil
		}
		if !s.take(',') {
			return s.unexpected("a comma or }")
		}
	}
}

// list scans the list at the scanner. It is aList only if all its items could be tokens or
// a mask's flags.
func (s *scanner) list(depth int) (column.Content, column.Tally, error) {
	kind, t := column.List, column.Tally{}
	s.pos++
	if s.take(']') {
		return kind, t, nil
	}
	for {
		s.pos += countIntegers(s.text[s.pos:], &t)
		item, err := s.value(depth)
		if err != nil {
			return kind, t, err
		}
		t.Items++
		switch item.Content {
		case column.Null, column.Boolean, column.Number:
			if IsZero(item.Text) {
				t.Zeros++
			}
		case column.Text:
			kind = column.TextList
		case column.Record:
			kind = column.RecordList
		default:
			kind = column.NestedList
		}
		if s.take(']') {
			return kind, t, nil
		}
		if !s.take(',') {
			return kind, t, s.unexpected("a comma or ]")
		}
	}
}

// IsZero reports whether a literal is null, false, or a number equal to 0.
func IsZero(literal []byte) bool {
	for _, c := range literal {
		if c != '0' && c != '-' && c != '.' {
			return c == 'n' || c == 'f' || c == 'e' || c == 'E'
		}
	}
	return true
}

func (s *scanner) number() error {
	s.takeWord("-")
	ok := s.takeWord("0") || s.digits()
	if ok && s.takeWord(".") {
		ok = s.digits()
	}
	if ok && (s.takeWord("e") || s.takeWord("E")) {
		_ = s.takeWord("+") || s.takeWord("-")
		ok = s.digits()
	}
	if !ok {
		return s.unexpected("a digit")
	}
	return nil
}

func (s *scanner) digits() bool {
	start := s.pos
	for s.pos < len(s.text) && column.IsDigit(s.text[s.pos]) {
		s.pos++
	}
	return s.pos > start
}

func (s *scanner) string() error {
	for s.pos++; ; {
		s.pos += plainBytes(s.text[s.pos:])
		switch {
		case s.takeWord(`"`):
			return nil
		case !s.takeWord(`\`):
			return s.unexpected("a closing quote")
		case !s.escape():
			return s.unexpected("an escape")
		}
	}
}

// escape moves past what follows a backslash.
func (s *scanner) escape() bool {
	if s.pos == len(s.text) {
		return false
	}
	switch s.text[s.pos] {
	case '"', '\\', '/', 'b', 'f', 'n', 'r', 't':
		s.pos++
		return true
	case 'u':
		for range 4 {
			if s.pos++; s.pos == len(s.text) || !isHex(s.text[s.pos]) {
				return false
			}
		}
		s.pos++
		return true
	}
	return false
}

func isHex(c byte) bool { return column.IsDigit(c) || (c|0x20)-'a' < 6 }

// unquote returns the content of a string that the scanner has checked.
func unquote(quoted []byte) []byte {
	if bytes.IndexByte(quoted, '\\') >= 0 {
		var s string
		if json.Unmarshal(quoted, &s) == nil {
			return []byte(s)
		}
	}
	return quoted[1 : len(quoted)-1]
}

// Parse scans text that may be one whole value.
func Parse(text []byte) (v column.Value, ok bool) {
	s := scanner{text: text}
	v, err := s.value(0)
	return v, err == nil && s.atEnd()
}
