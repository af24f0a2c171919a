package arrow

import (
	"bytes"
	"io"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/columnar"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

func contentOf(t arrow.DataType) column.Content {
	switch t := t.(type) {
	case *arrow.NullType:
		return column.Null
	case *arrow.BooleanType:
		return column.Boolean
	case *arrow.StructType, *arrow.MapType:
		return column.Record
	case *arrow.DictionaryType:
		return contentOf(t.ValueType)
	case arrow.ListLikeType:
		return columnar.ListOf(contentOf(t.Elem()))
	case arrow.BinaryDataType:
		return column.Text
	}
	if id := t.ID(); arrow.IsInteger(id) || arrow.IsFloating(id) || arrow.IsDecimal(id) {
		return column.Number
	}
	return column.OtherType
}

func newCursor(a arrow.Array, isMask bool) columnar.Cursor {
	get, row := newGetter(a, isMask), 0
	return func(v *column.Value) error {
		if row++; row > a.Len() {
			return io.EOF
		}
		if get(row-1, v); v.Tally.Items < 0 {
			return fault.Damaged("the offsets of a list are out of order")
		}
		return nil
	}
}

// A getter stores the i-th value of an array. A list with impossible offsets has -1 items.
type getter func(i int, v *column.Value)

func newGetter(a arrow.Array, isMask bool) getter {
	content := contentOf(a.DataType())
	get := func(i int, v *column.Value) { v.Text = append(v.Text[:0], a.ValueStr(i)...) }
	switch a := a.(type) {
	case *array.Int32:
		get = func(i int, v *column.Value) { v.Integer = int64(a.Value(i)) }
	case *array.Int64:
		get = func(i int, v *column.Value) { v.Integer = a.Value(i) }
	case *array.Dictionary:
		entry := newGetter(a.Dictionary(), isMask)
		get = func(i int, v *column.Value) { entry(a.GetValueIndex(i), v) }
	case array.ListLike:
		get = listGetter(a, isMask && content == column.List)
	}
	return func(i int, v *column.Value) {
		if v.Content = content; content == column.Null || a.IsNull(i) {
			v.Content = column.Null
		} else {
			get(i, v)
		}
	}
}

func listGetter(lists array.ListLike, isMask bool) getter {
	zeros := func(_, _ int) int { return 0 }
	if isMask {
		zeros = zeroCounter(lists.ListValues())
	}
	return func(i int, v *column.Value) {
		v.Tally.Items = -1
		if start, end := lists.ValueOffsets(i); 0 <= start && start <= end && end <= int64(lists.ListValues().Len()) {
			v.Tally = column.Tally{Items: int(end - start), Zeros: zeros(int(start), int(end))}
		}
	}
}

// zeroCounter returns a function that counts the items in a range that are 0, false or null.
func zeroCounter(items arrow.Array) func(start, end int) int {
	isZero := func(i int) bool {
		text := items.ValueStr(i)
		return text == "0" || text == "-0" || text == "false" || text == array.NullValueStr
	}
	if items.NullN() == 0 {
		switch items := items.(type) {
		case *array.Int8, *array.Uint8:
			flags := arrow.GetValues[byte](items.Data(), 1)
			if len(flags) == items.Len() {
				return func(start, end int) int { return bytes.Count(flags[start:end], []byte{0}) }
			}
		case *array.Int32:
			isZero = func(i int) bool { return items.Value(i) == 0 }
		case *array.Int64:
			isZero = func(i int) bool { return items.Value(i) == 0 }
		case *array.Boolean:
			isZero = func(i int) bool { return !items.Value(i) }
		}
	}
	return func(start, end int) (n int) {
		for i := start; i < end; i++ {
			if isZero(i) {
				n++
			}
		}
		return n
	}
}
