package packed

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/lengths/internal/column"
)

// A Dtype is a kind of fixed-size number, described as NumPy does. Its methods decode the
// number that starts raw.
type Dtype struct {
	Kind      byte // i, u, f, or b for booleans
	Size      int
	BigEndian bool
}

var nativeInt32 = Dtype{'i', 4, binary.NativeEndian.Uint16([]byte{0, 1}) == 1}

func (d Dtype) unsigned(raw []byte) (v uint64) {
	switch d.Size {
	case 1:
		v = uint64(raw[0])
	case 2:
		v = uint64(binary.LittleEndian.Uint16(raw))
	case 4:
		v = uint64(binary.LittleEndian.Uint32(raw))
	default:
		v = binary.LittleEndian.Uint64(raw)
	}
	if d.BigEndian {
		v = bits.ReverseBytes64(v) >> (64 - 8*d.Size)
	}
	return v
}

func (d Dtype) signed(raw []byte) int64 {
	unused := 64 - 8*d.Size
	return int64(d.unsigned(raw)<<unused) >> unused
}

func (d Dtype) float(raw []byte) float64 {
	if d.Size == 4 {
		return float64(math.Float32frombits(uint32(d.unsigned(raw))))
	}
	return math.Float64frombits(d.unsigned(raw))
}

// Length decodes a number that must be a length.
func (d Dtype) Length(raw []byte) (int32, error) {
	switch d.Kind {
	case 'u':
		return column.ToLength(d.unsigned(raw))
	case 'i':
		return column.ToLength(d.signed(raw))
	}
	return column.ToLength(d.float(raw))
}
