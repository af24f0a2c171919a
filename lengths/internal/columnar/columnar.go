// Package columnar turns batches of columns into rows, for Parquet and Arrow.
package columnar

import (
	"errors"
	"io"
	"iter"
	"slices"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
)

// A Batch is a Parquet row group or an Arrow record batch.
type Batch struct {
	Rows  int
	Bytes int64
	// Open starts on the i-th column.
	Open func(i int, needs Needs) Cursor
}

// Needs say how far a cursor must look into a column's lists. The zero value only counts items.
type Needs struct {
	Zeros bool // of every list, because the column is a mask
	Items bool // of some lists, for the sample
}

// A Cursor stores a column's next value, which holds until the call after. It ends with io.EOF.
// If items is not nil, the cursor appends the items of a list to it, with NaN for null.
type Cursor func(v *column.Value, items *[]float64) error

// Constant is the cursor of a column whose type says all there is to say.
func Constant(c column.Content, count int) Cursor {
	return func(v *column.Value, _ *[]float64) error {
		if count--; count < 0 {
			return io.EOF
		}
		*v = column.Value{Content: c}
		return nil
	}
}

// Read gives a file's batches to workers, several to a block where they are small.
func Read(f *rows.File, names []string, batches iter.Seq2[Batch, error]) error {
	const blockRows, blockBytes = 1 << 16, 4 << 20
	sel, err := column.Select(names, f.Request)
	if err != nil {
		return err
	}
	layout := rows.NewLayout(sel)
	var pending []Batch
	var sum Batch
	flush := func() error {
		all, size := pending, sum
		pending, sum = nil, Batch{}
		return f.Spawn(func(b *rows.Block) error {
			defer f.Advance(size.Bytes)
			b.Lengths = make([]int32, 0, size.Rows)
			parser := rows.NewParser(f, layout)
			for _, one := range all {
				if err := one.read(names, parser, b); err != nil {
					return fault.At(len(b.Lengths), err)
				}
			}
			return nil
		})
	}
	for one, failure := range batches {
		if failure != nil {
			_ = flush() // if it is stopped, an earlier fault is the one reported
			return fault.At(0, failure)
		}
		if one.Rows > fault.MaxRows {
			return fault.ErrTooManyRows
		}
		if one.Rows == 0 {
			continue
		}
		pending, sum.Rows, sum.Bytes = append(pending, one), sum.Rows+one.Rows, sum.Bytes+one.Bytes
		if sum.Rows >= blockRows || sum.Bytes >= blockBytes {
			if err := flush(); err != nil {
				return err
			}
		}
	}
	return flush()
}

// read adds the batch's rows to a block.
func (one Batch) read(names []string, parser *rows.Parser, b *rows.Block) (err error) {
	defer fault.Guard(&err)
	cursors := make([]Cursor, len(parser.Columns)) // nil for masks and labels that the file lacks
	for i, name := range parser.Columns {
		if found := slices.Index(names, name); found >= 0 {
			cursors[i] = one.Open(found, Needs{Zeros: parser.IsMask(i), Items: parser.Sampling()})
		}
	}
	for row := range one.Rows + 1 {
		wanted := parser.Wants(b)
		for i, next := range cursors {
			if next == nil {
				continue
			}
			var items *[]float64
			if wanted {
				items = &parser.Items[i]
				*items = (*items)[:0]
			}
			err := next(&parser.Values[i], items)
			if err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			if ended := err != nil; ended != (row == one.Rows) {
				return fault.Damaged("%s and its batch differ in length", column.Subject(parser.Columns[i]))
			}
		}
		if row < one.Rows {
			if err := parser.Add(b, column.ParseNumber); err != nil {
				return err
			}
		}
	}
	return nil
}

// ListOf says what a list holds, given what its items are.
func ListOf(item column.Content) column.Content {
	switch item {
	case column.Number, column.Boolean, column.Null:
		return column.List
	case column.Text:
		return column.TextList
	case column.Record:
		return column.RecordList
	case column.OtherType:
		return column.OtherType
	}
	return column.NestedList
}
