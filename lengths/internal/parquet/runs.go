package parquet

import (
	"encoding/binary"
	"math"
	"math/bits"
)

// runs decodes Parquet's hybrid of run-length encoding and bit packing, without expanding
// the runs as a general decoder must.
type runs struct {
	data   []byte
	width  int    // bits a value, at most 32
	left   int    // values in the current run
	value  int    // of a repeated run
	packed []byte // of a bit-packed run, or nil
	bit    int    // where its next value starts
}

// broken is the value of every run past the end of the data.
const broken = -1

func newRuns(data []byte, width int) *runs {
	if width == 0 {
		return &runs{left: math.MaxInt} // all values are 0, and need not be stored
	}
	return &runs{data: data, width: width}
}

// take returns the next value, and how many in a row it took that equal it: from 1 to most.
func (r *runs) take(most int) (value, n int) {
	for r.left == 0 {
		r.nextRun()
	}
	value, n = r.value, min(most, r.left)
	if r.packed != nil {
		var word [8]byte
		size := copy(word[:], r.packed[r.bit/8:])
		window := binary.LittleEndian.Uint64(word[:]) >> (r.bit % 8)
		value = int(window & (1<<r.width - 1))
		// Values equal their successors up to the lowest bit in which the window differs from
		// itself shifted by one value.
		known := 8*size - r.bit%8 - r.width
		n = min(n, 1+min(bits.TrailingZeros64(window^window>>r.width), known)/r.width)
		r.bit += n * r.width
	}
	r.left -= n
	return value, n
}

// skip moves past n values without decoding them, and reports false if there are fewer.
func (r *runs) skip(n int) bool {
	for n > 0 {
		for r.left == 0 {
			r.nextRun()
		}
		if r.packed == nil && r.value == broken {
			return false
		}
		passed := min(n, r.left)
		r.left, r.bit, n = r.left-passed, r.bit+passed*r.width, n-passed
	}
	return true
}

func (r *runs) nextRun() {
	header, n := binary.Uvarint(r.data)
	count, size := int(header>>1), (r.width+7)/8
	switch {
	case n <= 0 || header > math.MaxUint32 || header&1 == 0 && size > len(r.data)-n:
		*r = runs{left: math.MaxInt, value: broken}
	case header&1 == 1:
		size = min(count*r.width, len(r.data)-n) // some writers leave the padding off the last group of eight
		r.left, r.packed, r.bit, r.data = 8*size/r.width, r.data[n:n+size], 0, r.data[n+size:]
	default:
		var word [4]byte
		copy(word[:], r.data[n:n+size])
		r.left, r.packed, r.value, r.data = count, nil, int(binary.LittleEndian.Uint32(word[:])), r.data[n+size:]
	}
}
