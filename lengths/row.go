package lengths

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// A layout is a selection prepared for the text formats, which are read row by row.
type layout struct {
	columns []string // those to read, each once
	terms   []layoutTerm
	group   int     // index in columns, or -1
	bare    content // of rows that have no columns
}

type layoutTerm struct {
	term
	tokensAt, maskAt int   // indices in columns
	ifList, ifNumber error // why the column may not hold one
}

func newLayout(sel selection) *layout {
	l := &layout{group: -1}
	index := func(column string) int {
		if !slices.Contains(l.columns, column) {
			l.columns = append(l.columns, column)
		}
		return slices.Index(l.columns, column)
	}
	for _, t := range sel.terms {
		l.terms = append(l.terms, layoutTerm{t, index(t.name), index(t.mask), t.accepts(aList), t.accepts(aNumber)})
	}
	if sel.group != "" {
		l.group = index(sel.group)
	}
	return l
}

// A rowParser is one worker's place to gather the values of a row.
type rowParser struct {
	*layout
	values []value // by column; with no content where the row lacks it
	groups *groupNumbers
}

// newRowParser takes a nil layout for a piece with no rows.
func newRowParser(f *file, l *layout) *rowParser {
	if l == nil {
		return nil
	}
	return &rowParser{l, make([]value, len(l.columns)), &f.groups}
}

// add turns the gathered values into a row of the block.
func (r *rowParser) add(b *block, parse func(number []byte) (int32, error)) error {
	var sum int64
	for i := range r.terms {
		length, err := r.termLength(&r.terms[i], b, parse)
		if err != nil {
			return err
		}
		sum += int64(length)
	}
	length, err := toLength(sum)
	if err != nil {
		return err
	}
	if r.group >= 0 {
		key, err := groupKey(r.columns[r.group], r.values[r.group])
		if err != nil {
			return err
		}
		b.groups = append(b.groups, r.groups.of(key))
	}
	b.lengths = append(b.lengths, length)
	return nil
}

func (r *rowParser) termLength(t *layoutTerm, b *block, parse func([]byte) (int32, error)) (int, error) {
	v, mask := &r.values[t.tokensAt], &r.values[t.maskAt]
	switch {
	case v.content == "":
		return 0, errMissing(t.name)
	case v.content == aNumber && t.ifNumber != nil:
		return 0, t.ifNumber
	case v.content == aText && t.ifList != nil: // a column of lengths, some of them in quotes
		length, err := parseCell(v.text)
		return int(length), err
	case v.content == aNumber:
		length, err := parse(v.text)
		return int(length), err
	case v.content != aList:
		return 0, holds(t.name, v.content)
	case t.ifList != nil:
		return 0, t.ifList
	case mask.content == aList:
		return t.masked(v.tally.items, mask.tally)
	case mask.content == "", mask.content == aNull:
		b.unmasked = true
		return v.tally.items, nil
	}
	return 0, t.notMask(mask.content)
}

func errMissing(column string) error {
	return hint.With(fmt.Errorf("the row has no %q, which the first row has", column),
		"give every row that column, or remove the rows that lack it")
}

// groupKey returns the text that names a value's group. 7.0, as pandas may write 7, is 7.
func groupKey(column string, v value) ([]byte, error) {
	switch v.content {
	case "":
		return nil, errMissing(column)
	case aText:
		return v.text, nil
	case aNumber:
		key := bytes.TrimSuffix(v.text, []byte(".0"))
		if len(bytes.TrimLeft(key, "-0123456789")) == 0 {
			return key, nil
		}
		return nil, notGroup(column, content(excerpt(v.text)))
	}
	return nil, notGroup(column, v.content)
}
