// Package parquet reads Parquet files. parquet-go decodes all but the levels of lists.
package parquet

import (
	"errors"
	"strings"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/columnar"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A file starts and ends with one of these. The second says that its footer is encrypted.
const (
	Magic          = "PAR1"
	EncryptedMagic = "PARE"
)

// Read reads the row groups that the footer lists.
func Read(f *rows.File, in *source.Input) (err error) {
	defer fault.Guard(&err)
	stored, err := openParquet(in)
	if err != nil {
		return err
	}
	fields := stored.Root().Columns()
	var names []string
	for _, field := range fields {
		names = append(names, field.Name())
	}
	return columnar.Read(f, names, func(yield func(columnar.Batch, error) bool) {
		for n, group := range stored.Metadata().RowGroups {
			one := columnar.Batch{Rows: int(group.NumRows), Bytes: max(0, group.TotalCompressedSize)}
			one.Open = func(i int, needs columnar.Needs) columnar.Cursor { return describe(fields[i]).open(stored, n, needs) }
			if !yield(one, nil) {
				return
			}
		}
	})
}

func openParquet(in *source.Input) (*parquet.File, error) {
	if err := in.Spool(); err != nil {
		return nil, err
	}
	stored, err := parquet.OpenFile(in.Disk, in.Size,
		parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true), parquet.ReadBufferSize(64<<10))
	switch { // parquet-go tells these apart in words alone
	case err == nil:
	case strings.Contains(err.Error(), "no DecryptionConfig"):
		return nil, hint.With(errors.New("the Parquet file is encrypted"),
			"read it with its keys, and pipe in or save the length of each row")
	case strings.Contains(err.Error(), "magic footer"):
		return nil, hint.With(errors.New("the file is cut short: it has no Parquet footer"),
			"copy it again, or close the writer that made it")
	default:
		return nil, fault.OfLibrary(err)
	}
	left := stored.NumRows()
	if left > fault.MaxRows {
		return nil, fault.ErrTooManyRows
	}
	for _, group := range stored.RowGroups() {
		if left -= group.NumRows(); group.NumRows() < 0 || left < 0 {
			left = -1
			break
		}
	}
	if left != 0 {
		return nil, fault.Damaged("its row groups do not add up to its %d rows", stored.NumRows())
	}
	return stored, nil
}

// A field is a top-level column. Each value in its pages has a repetition level, 0 if it starts a
// row, and a definition level, which counts how many of the optional and repeated nodes above it exist.
type field struct {
	content   column.Content
	leaf      *parquet.Column
	logical   any // the leaf's logical type
	itemLevel int // the definition level from which a list has an item
}

// describe tells what a field holds. A list is a group, a repeated group and a leaf; older
// writers leave out one or both of the groups.
func describe(node *parquet.Column) field {
	children := node.Columns()
	var f field
	switch {
	case node.Leaf():
		f = field{content: leafContent(node.Type()), leaf: node, logical: logicalType(node.Type())}
	case len(children) == 1 && (children[0].Repeated() || node.Repeated()):
		f = describe(children[0])
	default:
		f.content = column.Record
	}
	if node.Repeated() {
		f.content, f.itemLevel = columnar.ListOf(f.content), node.MaxDefinitionLevel()
	}
	return f
}

func leafContent(t parquet.Type) column.Content {
	switch logicalType(t).(type) {
	case *format.NullType:
		return column.Null
	case *format.DecimalType:
		return column.Number
	case *format.DateType, *format.TimeType, *format.TimestampType:
		return column.OtherType
	}
	switch t.Kind() {
	case parquet.Boolean:
		return column.Boolean
	case parquet.Int32, parquet.Int64, parquet.Float, parquet.Double:
		return column.Number
	case parquet.ByteArray:
		return column.Text
	default:
		return column.OtherType
	}
}

func logicalType(t parquet.Type) any {
	if logical := t.LogicalType(); logical != nil {
		return logical.Value
	}
	return nil
}

// open starts on the field's chunk of a row group.
func (f field) open(stored *parquet.File, group int, needs columnar.Needs) columnar.Cursor {
	metadata := &stored.Metadata().RowGroups[group]
	switch {
	case f.content != column.List && f.content != column.Number && f.content != column.Text:
		return columnar.Constant(f.content, int(metadata.NumRows))
	case f.leaf.Index() < 0 || f.leaf.Index() >= len(metadata.Columns):
		return func(*column.Value, *[]float64) error { return fault.Damaged("a row group lacks a column") }
	}
	chunk := &metadata.Columns[f.leaf.Index()].MetaData
	if chunk.Codec == format.LZO || chunk.Codec == format.Lz4 { //nolint:staticcheck // older files have it
		return func(*column.Value, *[]float64) error { return fault.Unsupported("the compression %v", chunk.Codec) }
	} else if f.content == column.List {
		return (&lists{field: f, pages: newPageReader(f, stored, chunk, needs)}).next
	}
	return (&scalars{field: f, pages: stored.RowGroups()[group].ColumnChunks()[f.leaf.Index()].Pages()}).next
}
