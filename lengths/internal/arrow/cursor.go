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

func newCursor(a arrow.Array, needs columnar.Needs) columnar.Cursor {
	get, row := newGetter(a, needs), 0
	return func(v *column.Value, items *[]float64) error {
		if row++; row > a.Len() {
			return io.EOF
		}
		if get(row-1, v, items); v.Tally.Items < 0 {
			return fault.Damaged("the offsets of a list are out of order")
		}
		return nil
	}
}

// A getter stores the i-th value of an array, as a cursor does. A list with impossible offsets has -1 items.
type getter func(i int, v *column.Value, items *[]float64)

func newGetter(a arrow.Array, needs columnar.Needs) getter {
	content := contentOf(a.DataType())
	get := func(i int, v *column.Value, _ *[]float64) { v.Text = append(v.Text[:0], a.ValueStr(i)...) }
	switch a := a.(type) {
	case *array.Int32:
		get = func(i int, v *column.Value, _ *[]float64) { v.Integer = int64(a.Value(i)) }
	case *array.Int64:
		get = func(i int, v *column.Value, _ *[]float64) { v.Integer = a.Value(i) }
	case *array.Dictionary:
		entry := newGetter(a.Dictionary(), needs)
		get = func(i int, v *column.Value, items *[]float64) { entry(a.GetValueIndex(i), v, items) }
	case array.ListLike:
		if content != column.List {
			needs = columnar.Needs{}
		}
		get = listGetter(a, needs)
	}
	return func(i int, v *column.Value, items *[]float64) {
		if v.Content = content; content == column.Null || a.IsNull(i) {
			v.Content = column.Null
		} else {
			get(i, v, items)
		}
	}
}

func listGetter(lists array.ListLike, needs columnar.Needs) getter {
	zeros := func(_, _ int) int { return 0 }
	if needs.Zeros {
		zeros = zeroCounter(lists.ListValues())
	}
	item := itemDecoder(lists.ListValues())
	return func(i int, v *column.Value, items *[]float64) {
		start, end := lists.ValueOffsets(i)
		if start < 0 || end < start || end > int64(lists.ListValues().Len()) {
			v.Tally.Items = -1
			return
		}
		v.Tally = column.Tally{Items: int(end - start), Zeros: zeros(int(start), int(end))}
		if needs.Items && items != nil && v.Tally.Items <= fault.MaxKeptTokens { // the parser refuses a longer row
			for j := start; j < end; j++ {
				*items = append(*items, item(int(j)))
			}
		}
	}
}

// itemDecoder returns a function that gives the i-th of the items of all lists, or NaN for null.
func itemDecoder(items arrow.Array) func(i int) float64 {
	if items.NullN() == 0 {
		switch items := items.(type) {
		case *array.Int8:
			return func(i int) float64 { return float64(items.Value(i)) }
		case *array.Int32:
			return func(i int) float64 { return float64(items.Value(i)) }
		case *array.Int64:
			return func(i int) float64 { return float64(items.Value(i)) }
		}
	}
	return func(i int) float64 { return column.ParseItem([]byte(items.ValueStr(i))) }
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
