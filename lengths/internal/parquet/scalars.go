package parquet

import (
	"errors"
	"io"
	"math/big"
	"strconv"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// scalars reads a column of numbers or strings.
type scalars struct {
	field
	pages  parquet.Pages
	last   parquet.Page
	page   parquet.ValueReader
	buffer [256]parquet.Value
	ready  []parquet.Value
}

func (s *scalars) next(v *column.Value, _ *[]float64) error {
	for len(s.ready) == 0 {
		if s.page == nil {
			var err error
			parquet.Release(s.last)
			if s.last, err = s.pages.ReadPage(); errors.Is(err, io.EOF) {
				return io.EOF
			} else if err != nil {
				return fault.OfLibrary(err)
			}
			s.page = s.last.Values()
		}
		n, err := s.page.ReadValues(s.buffer[:])
		if s.ready = s.buffer[:n]; errors.Is(err, io.EOF) {
			s.page = nil
		} else if err != nil {
			return fault.OfLibrary(err)
		}
	}
	s.convert(s.ready[0], v)
	s.ready = s.ready[1:]
	return nil
}

func (f field) convert(stored parquet.Value, v *column.Value) {
	decimal, isDecimal := f.logical.(*format.DecimalType)
	integer, isInteger := f.logical.(*format.IntType)
	isUnsigned := isInteger && !integer.IsSigned
	v.Content, v.Text = f.content, v.Text[:0]
	switch kind := stored.Kind(); {
	case stored.IsNull():
		v.Content = column.Null
	case isDecimal:
		v.Text = append(v.Text, decimalText(stored, decimal.Scale)...)
	case kind == parquet.Int32 && isUnsigned:
		v.Integer = int64(stored.Uint32())
	case kind == parquet.Int32:
		v.Integer = int64(stored.Int32())
	case kind == parquet.Int64 && isUnsigned:
		v.Text = strconv.AppendUint(v.Text, stored.Uint64(), 10)
	case kind == parquet.Int64:
		v.Integer = stored.Int64()
	case kind == parquet.Float:
		v.Text = strconv.AppendFloat(v.Text, float64(stored.Float()), 'f', -1, 64)
	case kind == parquet.Double:
		v.Text = strconv.AppendFloat(v.Text, stored.Double(), 'f', -1, 64)
	default:
		v.Text = append(v.Text, stored.ByteArray()...)
	}
}

// decimalText spells a DECIMAL, which is an integer, perhaps in big-endian bytes, over a power of ten.
func decimalText(stored parquet.Value, scale int32) string {
	unscaled := new(big.Int)
	switch stored.Kind() {
	case parquet.Int32:
		unscaled.SetInt64(int64(stored.Int32()))
	case parquet.Int64:
		unscaled.SetInt64(stored.Int64())
	default:
		data := stored.ByteArray()
		if unscaled.SetBytes(data); len(data) > 0 && data[0] >= 0x80 {
			unscaled.Sub(unscaled, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
		}
	}
	if scale == 0 {
		return unscaled.String()
	}
	return unscaled.String() + "e" + strconv.Itoa(-int(scale))
}
