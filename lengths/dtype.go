package lengths

import (
	"encoding/binary"
	"math"
	"math/bits"
)

// A dtype is a kind of fixed-size number, described as NumPy does. Its methods decode the
// number that starts raw.
type dtype struct {
	kind      byte // i, u, f, or b for booleans
	size      int
	bigEndian bool
}

var nativeInt32 = dtype{'i', 4, binary.NativeEndian.Uint16([]byte{0, 1}) == 1}

func (d dtype) unsigned(raw []byte) (v uint64) {
	switch d.size {
	case 1:
		v = uint64(raw[0])
	case 2:
		v = uint64(binary.LittleEndian.Uint16(raw))
	case 4:
		v = uint64(binary.LittleEndian.Uint32(raw))
	default:
		v = binary.LittleEndian.Uint64(raw)
	}
	if d.bigEndian {
		v = bits.ReverseBytes64(v) >> (64 - 8*d.size)
	}
	return v
}

func (d dtype) signed(raw []byte) int64 {
	unused := 64 - 8*d.size
	return int64(d.unsigned(raw)<<unused) >> unused
}

func (d dtype) float(raw []byte) float64 {
	if d.size == 4 {
		return float64(math.Float32frombits(uint32(d.unsigned(raw))))
	}
	return math.Float64frombits(d.unsigned(raw))
}

func (d dtype) length(raw []byte) (int32, error) {
	switch d.kind {
	case 'u':
		return toLength(d.unsigned(raw))
	case 'i':
		return toLength(d.signed(raw))
	}
	return toLength(d.float(raw))
}

// zeros counts the zeros among all the numbers in raw.
func (d dtype) zeros(raw []byte) (n int) {
	if d.kind == 'f' {
		for ; len(raw) > 0; raw = raw[d.size:] {
			if d.float(raw) == 0 {
				n++
			}
		}
		return n
	}
	// Adding to the low bits of each number carries into its top bit unless they are zero.
	var top uint64
	for bit := 8*d.size - 1; bit < 64; bit += 8 * d.size {
		top |= 1 << bit
	}
	for ; len(raw) >= 8; raw = raw[8:] {
		word := binary.LittleEndian.Uint64(raw)
		n += bits.OnesCount64(top &^ (word | (word&^top + ^top)))
	}
	for ; len(raw) > 0; raw = raw[d.size:] {
		if d.unsigned(raw) == 0 {
			n++
		}
	}
	return n
}
