package lengths

import (
	"fmt"
	"iter"
	"runtime"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/internal/hint"
)

// Parquet and Arrow both store batches of rows, each column apart. This file turns batches
// into blocks; the formats only have to scan one column of one batch.

// A field describes a column.
type field struct {
	name    string
	content content
	dtype   dtype // of the number, or of the list's items
}

// description finds the field in a format's own type of column, which embeds it.
func (f field) description() field { return f }

// A cell is one row of a column.
type cell struct {
	null  bool
	tally tally  // of a list
	raw   []byte // a string, or a number in the field's dtype; valid during the visit
}

// A batch is a Parquet row group or an Arrow record batch.
type batch struct {
	rows  int
	bytes int64
	// scan visits a column's cells in order. Only with zeros does it look into lists.
	scan func(column int, zeros bool, visit func(*cell) error) error
}

// A projection is a selection prepared for the columnar formats.
type projection struct {
	fields []field
	terms  []projectedTerm
	group  int // index in fields, or -1
}

type projectedTerm struct {
	term
	tokensAt, maskAt int // indices in fields; maskAt is -1 without a mask
}

// project selects the columns, and refuses those whose type cannot serve.
func project[C interface{ description() field }](columns []C, opts Options) (*projection, error) {
	fields, names := make([]field, len(columns)), make([]string, len(columns))
	for i, c := range columns {
		fields[i] = c.description()
		names[i] = fields[i].name
	}
	sel, err := selectColumns(names, opts)
	if err != nil {
		return nil, err
	}
	p := &projection{fields: fields, group: -1}
	for _, t := range sel.terms {
		tokensAt, maskAt := slices.Index(names, t.name), slices.Index(names, t.mask)
		switch c := fields[tokensAt].content; {
		case c != aList && c != aNumber:
			return nil, holds(t.name, c)
		case t.accepts(c) != nil:
			return nil, t.accepts(c)
		case c == aNumber, maskAt >= 0 && fields[maskAt].content == aNull:
			maskAt = -1
		case maskAt >= 0 && fields[maskAt].content != aList:
			return nil, t.notMask(fields[maskAt].content)
		}
		p.terms = append(p.terms, projectedTerm{t, tokensAt, maskAt})
	}
	if sel.group != "" {
		p.group = slices.Index(names, sel.group)
		if c := fields[p.group].content; c != aText && c != aNumber {
			return nil, notGroup(sel.group, c)
		}
	}
	return p, nil
}

// readBatches gives the batches to workers, several to a block where they are small.
func (f *file) readBatches(p *projection, batches iter.Seq2[batch, error]) error {
	const blockRows, blockBytes = 1 << 16, 4 << 20
	var pending []batch
	var sum batch
	flush := func() error {
		all, size := pending, sum
		pending, sum = nil, batch{}
		return f.spawn(func(b *block) error {
			defer f.advance(size.bytes)
			b.lengths = make([]int32, 0, size.rows)
			for _, one := range all {
				if err := p.read(one, b, &f.groups); err != nil {
					return err
				}
			}
			return nil
		})
	}
	for one, failure := range batches {
		if failure != nil {
			_ = flush() // if it is stopped, an earlier fault is the one reported
			return at(0, failure)
		}
		if one.rows == 0 {
			continue
		}
		pending, sum.rows, sum.bytes = append(pending, one), sum.rows+one.rows, sum.bytes+one.bytes
		if sum.rows >= blockRows || sum.bytes >= blockBytes {
			if err := flush(); err != nil {
				return err
			}
		}
	}
	return flush()
}

// guard, deferred, turns an index out of range into an error. Binary files are full of
// offsets and counts, and bounds checks are what validates most of them, here and in the
// libraries. Sizes of allocations and numbers of rows are checked explicitly.
func guard(err *error) {
	switch r := recover().(type) {
	case nil:
	case runtime.Error:
		*err = damaged("an offset or a count is out of range")
	default:
		*err = damaged("%v", r)
	}
}

// read adds a batch's rows to a block that has room for them.
func (p *projection) read(one batch, b *block, groups *groupNumbers) error {
	first := len(b.lengths)
	b.lengths = b.lengths[:first+one.rows]
	sums := b.lengths[first:]

	scan := func(column int, zeros bool, visit func(row int, c *cell) error) (err error) {
		row := 0
		defer func() { err = at(first+row, err) }()
		defer guard(&err)
		err = one.scan(column, zeros, func(c *cell) error {
			if row == one.rows {
				return damaged("%s has more rows than its batch", subject(p.fields[column].name))
			}
			if err := visit(row, c); err != nil {
				return err
			}
			row++
			return nil
		})
		if err == nil && row < one.rows {
			err = damaged("%s has fewer rows than its batch", subject(p.fields[column].name))
		}
		return err
	}

	for i, t := range p.terms {
		lengths := sums
		if i > 0 {
			lengths = make([]int32, one.rows)
		}
		if err := p.readTerm(t, scan, lengths, b); err != nil {
			return err
		}
		if i > 0 {
			for row, length := range lengths {
				var err error
				if sums[row], err = toLength(int64(sums[row]) + int64(length)); err != nil {
					return at(first+row, err)
				}
			}
		}
	}
	if p.group < 0 {
		return nil
	}
	var key []byte
	return scan(p.group, false, func(_ int, c *cell) (err error) {
		if key, err = p.fields[p.group].appendKey(key[:0], c); err == nil {
			b.groups = append(b.groups, groups.of(key))
		}
		return err
	})
}

type scanFunc func(column int, zeros bool, visit func(row int, c *cell) error) error

func (p *projection) readTerm(t projectedTerm, scan scanFunc, lengths []int32, b *block) error {
	f := p.fields[t.tokensAt]
	err := scan(t.tokensAt, false, func(row int, c *cell) (err error) {
		switch {
		case c.null:
			err = holds(t.name, aNull)
		case f.content == aNumber:
			lengths[row], err = f.dtype.length(c.raw)
		default:
			lengths[row], err = toLength(int64(c.tally.items))
		}
		return err
	})
	if err != nil || t.maskAt < 0 {
		b.unmasked = b.unmasked || f.content == aList
		return err
	}
	return scan(t.maskAt, true, func(row int, c *cell) error {
		if c.null {
			b.unmasked = true
			return nil
		}
		kept, err := t.masked(int(lengths[row]), c.tally)
		lengths[row] = int32(kept)
		return err
	})
}

// appendKey appends the text that names a cell's group.
func (f field) appendKey(key []byte, c *cell) ([]byte, error) {
	switch {
	case c.null:
		return nil, notGroup(f.name, aNull)
	case f.content == aText:
		return append(key, c.raw...), nil
	case f.dtype.kind == 'u':
		return strconv.AppendUint(key, f.dtype.unsigned(c.raw), 10), nil
	case f.dtype.kind == 'i':
		return strconv.AppendInt(key, f.dtype.signed(c.raw), 10), nil
	}
	v := f.dtype.float(c.raw)
	if v != float64(int64(v)) {
		return nil, notGroup(f.name, content(fmt.Sprint(v)))
	}
	return strconv.AppendInt(key, int64(v), 10), nil
}

// listOf says what a list holds, given what its items are.
func listOf(item content) content {
	switch item {
	case aNumber, aBoolean, aNull:
		return aList
	case aText:
		return aTextList
	case aRecord:
		return aRecordList
	case aOtherType:
		return aOtherType
	}
	return aNestedList
}

// unsupported reports a valid but rare feature of a format.
func unsupported(format string, args ...any) error {
	return hint.With(fmt.Errorf(format+" is not supported", args...),
		"save the data again with pyarrow or datasets, in their default settings")
}

// readAt reads a range of the input that must lie within it.
func (in *input) readAt(offset, size int64) ([]byte, error) {
	if offset < 0 || size < 0 {
		return nil, damaged("an offset or a size is negative")
	}
	if size > in.size-offset {
		return nil, errCut
	}
	data := make([]byte, size)
	if _, err := in.disk.ReadAt(data, offset); err != nil {
		return nil, readFailure(err)
	}
	return data, nil
}
