package csv

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/json"
)

// parseValue tells what a cell holds. A group's name is its text, whatever that is.
func parseValue(name string, text []byte, isGroup bool) (column.Value, error) {
	v := column.Value{Content: column.Text, Text: bytes.TrimSpace(text)}
	switch {
	case len(v.Text) == 0:
		v.Content = column.Null
	case isGroup:
	case v.Text[0] == '[':
		return parseList(name, v.Text)
	case !bytes.ContainsAny(v.Text, "0123456789"):
		if slices.Contains([]string{"nan", "none", "null", "na", "n/a", "#n/a"}, strings.ToLower(string(v.Text))) {
			v.Content = column.Null
		}
	case column.IsDigit(v.Text[len(v.Text)-1]) && !column.IsTokens(name), column.IsNumber(v.Text):
		v.Content = column.Number
	}
	return v, nil
}

// parseList counts a list as JSON or Python writes it, or as NumPy does, with no commas.
func parseList(name string, text []byte) (column.Value, error) {
	if v, ok := json.Parse(text); ok {
		return v, nil
	}
	items, closed := bytes.CutSuffix(text[1:], []byte("]"))
	if !closed {
		return column.Value{}, hint.With(fmt.Errorf("the list in %s is not closed", column.Subject(name)),
			"quote the list; a spreadsheet cuts cells at 32,767 characters, so prefer JSON Lines or Parquet")
	}
	v := column.Value{Content: column.List, Text: text}
	switch {
	case bytes.IndexByte(items, '{') >= 0:
		return column.Value{Content: column.RecordList}, nil
	case bytes.ContainsAny(items, `'"`):
		return column.Value{Content: column.TextList}, nil
	case bytes.IndexByte(items, '[') >= 0:
		return column.Value{Content: column.NestedList}, nil
	case bytes.Contains(items, []byte("...")):
		return v, hint.With(fmt.Errorf("the list in %s is abbreviated with \"...\"", column.Subject(name)),
			"export with to_parquet or to_json, which keep long lists whole, or name a column of lengths with {Column}")
	}
	for item := range column.SplitList(items) {
		item = bytes.TrimSpace(item)
		_, isInteger := column.SmallInteger(item)
		switch word := string(item); {
		case word == "False", word == "None":
			v.Tally.Zeros++
		case word == "True":
		case !isInteger && !column.IsNumber(item):
			return v, hint.With(fmt.Errorf("the list in %s holds %s", column.Subject(name), fault.Excerpt(item)),
				"write the token ids as bare numbers")
		case json.IsZero(item):
			v.Tally.Zeros++
		}
		v.Tally.Items++
	}
	return v, nil
}
