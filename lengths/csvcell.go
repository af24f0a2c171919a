package lengths

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// parseValue tells what a cell holds. A group's name is its text, whatever that is.
func parseValue(column string, text []byte, isGroup bool) (value, error) {
	v := value{content: aText, text: bytes.TrimSpace(text)}
	switch {
	case len(v.text) == 0:
		v.content = aNull
	case isGroup:
	case v.text[0] == '[':
		return parseList(column, v.text)
	case !bytes.ContainsAny(v.text, "0123456789"):
		if slices.Contains([]string{"nan", "none", "null", "na", "n/a", "#n/a"}, strings.ToLower(string(v.text))) {
			v.content = aNull
		}
	case isDigit(v.text[len(v.text)-1]) && !isTokens(column), isNumber(v.text):
		v.content = aNumber
	}
	return v, nil
}

// parseList counts a list as JSON or Python writes it, or as NumPy does, with no commas.
func parseList(column string, text []byte) (value, error) {
	s := scanner{text: text}
	if v, err := s.value(0); err == nil && s.atEnd() {
		return v, nil
	}
	items, closed := bytes.CutSuffix(text[1:], []byte("]"))
	if !closed {
		return value{}, hint.With(fmt.Errorf("the list in %s is not closed", subject(column)),
			"quote the list; a spreadsheet cuts cells at 32,767 characters, so prefer JSON Lines or Parquet")
	}
	v := value{content: aList}
	separated := bytes.FieldsSeq(items)
	if bytes.IndexByte(items, ',') >= 0 {
		separated = bytes.SplitSeq(items, []byte(","))
	}
	switch {
	case bytes.IndexByte(items, '{') >= 0:
		return value{content: aRecordList}, nil
	case bytes.ContainsAny(items, `'"`):
		return value{content: aTextList}, nil
	case bytes.IndexByte(items, '[') >= 0:
		return value{content: aNestedList}, nil
	case bytes.Contains(items, []byte("...")):
		return v, hint.With(fmt.Errorf("the list in %s is abbreviated with \"...\"", subject(column)),
			"export with to_parquet or to_json, which keep long lists whole, or name a column of lengths with --column")
	}
	for item := range separated {
		item = bytes.TrimSpace(item)
		_, isInteger := smallInteger(item)
		switch word := string(item); {
		case word == "False", word == "None":
			v.tally.zeros++
		case word == "True":
		case !isInteger && !isNumber(item):
			return v, hint.With(fmt.Errorf("the list in %s holds %s", subject(column), excerpt(item)),
				"write the token ids as bare numbers")
		case isZero(item):
			v.tally.zeros++
		}
		v.tally.items++
	}
	return v, nil
}
