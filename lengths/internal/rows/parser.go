package rows

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// A Layout is a selection prepared for reading row by row.
type Layout struct {
	packed  bool
	Columns []string // those to read, each once
	Terms   []layoutTerm
	Group   int            // index in columns, or -1
	Bare    column.Content // of rows that have no columns

	labelsAt []int // indices in columns, in the order of [column.Selection.Labels]
}

type layoutTerm struct {
	column.Term
	tokensAt, maskAt int   // indices in columns
	ifList, ifNumber error // why the column may not hold one
}

// NewLayout numbers the columns of a selection.
func NewLayout(sel column.Selection) *Layout {
	l := &Layout{Group: -1, packed: sel.Packed}
	index := func(name string) int {
		if !slices.Contains(l.Columns, name) {
			l.Columns = append(l.Columns, name)
		}
		return slices.Index(l.Columns, name)
	}
	for _, t := range sel.Terms {
		l.Terms = append(l.Terms, layoutTerm{t, index(t.Name), index(t.Mask), t.Accepts(column.List), t.Accepts(column.Number)})
	}
	if sel.Group != "" {
		l.Group = index(sel.Group)
	}
	for _, name := range sel.Labels {
		l.labelsAt = append(l.labelsAt, index(name))
	}
	return l
}

// IsMask reports whether the i-th column masks a term.
func (l *Layout) IsMask(i int) bool {
	return slices.ContainsFunc(l.Terms, func(t layoutTerm) bool { return t.maskAt == i })
}

// A Parser is one worker's place to gather the values of a row.
type Parser struct {
	*Layout
	Values []column.Value // by column; with no content where the row lacks it
	groups *groupNumbers
	key    []byte

	Items   [][]float64 // by column, the items of a wanted row's lists, with NaN for null
	sampler *sampler    // nil if no row of this layout can be sampled
	masks   []int       // scratch space of labelColumns
}

// NewParser takes a nil layout for a piece with no rows.
func NewParser(f *File, l *Layout) *Parser {
	if l == nil {
		return nil
	}
	r := &Parser{Layout: l, Values: make([]column.Value, len(l.Columns)), groups: &f.Groups}
	if l.labelsAt != nil {
		r.Items, r.sampler = make([][]float64, len(l.Columns)), f.sampler
	}
	return r
}

// Add turns the gathered values into a row of the block.
func (r *Parser) Add(b *Block, parse func(number []byte) (int32, error)) error {
	var sum int64
	for i := range r.Terms {
		length, err := r.termLength(&r.Terms[i], b, parse)
		if err != nil {
			return err
		}
		sum += int64(length)
	}
	length, err := column.ToLength(sum)
	if err != nil {
		return err
	}
	if r.Group >= 0 {
		key, err := r.groupKey(r.Columns[r.Group], &r.Values[r.Group])
		if err != nil {
			return err
		}
		b.Groups = append(b.Groups, r.groups.of(key))
	}
	if r.Sampling() {
		if err := r.sample(b); err != nil {
			return err
		}
	}
	b.Lengths, b.Packed = append(b.Lengths, length), r.packed
	return nil
}

func (r *Parser) termLength(t *layoutTerm, b *Block, parse func([]byte) (int32, error)) (int, error) {
	v, mask := &r.Values[t.tokensAt], &r.Values[t.maskAt]
	switch {
	case v.Content == "":
		return 0, errMissing(t.Name)
	case v.Content == column.Number && t.ifNumber != nil:
		return 0, t.ifNumber
	case v.Content == column.Text && t.ifList != nil: // a column of lengths, some of them in quotes
		length, err := column.ParseCell(v.Text)
		return int(length), err
	case v.Content == column.Number && len(v.Text) == 0:
		length, err := column.ToLength(v.Integer)
		return int(length), err
	case v.Content == column.Number:
		length, err := parse(v.Text)
		return int(length), err
	case v.Content != column.List:
		return 0, column.Holds(t.Name, v.Content)
	case t.ifList != nil:
		return 0, t.ifList
	case mask.Content == column.List:
		return t.Masked(v.Tally.Items, mask.Tally)
	case mask.Content == "", mask.Content == column.Null:
		b.Unmasked = true
		return v.Tally.Items, nil
	}
	return 0, t.NotMask(mask.Content)
}

func errMissing(name string) error {
	return hint.With(fmt.Errorf("the row has no %q, which the first row has", name),
		"give every row that column, or remove the rows that lack it")
}

// groupKey returns the text that names a value's group. 7.0, as pandas may write 7, is 7.
func (r *Parser) groupKey(name string, v *column.Value) ([]byte, error) {
	switch v.Content {
	case "":
		return nil, errMissing(name)
	case column.Text:
		return v.Text, nil
	case column.Number:
		whole := v.Integer
		if len(v.Text) > 0 {
			if key := bytes.TrimSuffix(v.Text, []byte(".0")); len(bytes.TrimLeft(key, "-0123456789")) == 0 {
				return key, nil
			}
			number, err := strconv.ParseFloat(string(v.Text), 64)
			if whole = int64(number); err != nil || math.Abs(number) >= 1<<53 || float64(whole) != number {
				return nil, column.NotGroup(name, column.Content(fault.Excerpt(v.Text)))
			}
		}
		r.key = strconv.AppendInt(r.key[:0], whole, 10)
		return r.key, nil
	}
	return nil, column.NotGroup(name, v.Content)
}
