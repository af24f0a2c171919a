package lengths

import (
	"encoding/binary"
	"math"
	"math/bits"
	"slices"

	"github.com/parquet-go/parquet-go/encoding/delta"
	"github.com/parquet-go/parquet-go/format"
)

// runs decodes Parquet's hybrid of run-length encoding and bit packing, without expanding
// the runs as a general decoder must. Reading past the end is an index out of range.
type runs struct {
	data   []byte
	width  int    // bits a value
	left   int    // values in the current run
	value  int    // of a repeated run
	packed []byte // of a bit-packed run, or nil
	bit    int    // where its next value starts
}

func newRuns(data []byte, width int) runs {
	if width == 0 {
		return runs{left: math.MaxInt} // all values are 0, and need not be stored
	}
	return runs{data: data, width: width}
}

// take returns the next value, and how many in a row it took that equal it: from 1 to most.
func (r *runs) take(most int) (value, n int) {
	for r.left == 0 {
		r.nextRun()
	}
	value, n = r.value, min(most, r.left)
	if r.packed != nil {
		var window uint64
		rest := r.packed[r.bit/8 : max(len(r.packed), (r.bit+r.width+7)/8)]
		if len(rest) >= 8 {
			window = binary.LittleEndian.Uint64(rest)
		} else {
			for i, b := range rest {
				window |= uint64(b) << (8 * i)
			}
		}
		window >>= r.bit % 8
		value = int(window & (1<<r.width - 1))
		// Values equal their successors up to the lowest bit in which the window differs from
		// itself shifted by one value.
		known := min(8*len(rest), 64) - r.bit%8 - r.width
		n = min(n, 1+min(bits.TrailingZeros64(window^window>>r.width), known)/r.width)
		r.bit += n * r.width
	}
	r.left -= n
	return value, n
}

func (r *runs) nextRun() {
	header, n := binary.Uvarint(r.data)
	if n <= 0 || header > math.MaxUint32 {
		panic("a run of levels or indices does not decode")
	}
	count := int(header >> 1)
	if header&1 == 1 {
		// Some writers leave the padding off the last group of eight.
		r.packed, r.data = cut(r.data[n:], min(count*r.width, len(r.data)-n))
		r.left, r.bit = 8*count, 0
		return
	}
	var value []byte
	value, r.data = cut(r.data[n:], (r.width+7)/8)
	r.left, r.packed, r.value = count, nil, 0
	for i, b := range value {
		r.value |= int(b) << (8 * i)
	}
}

// A vector is numbers of one dtype, or strings between offsets.
type vector struct {
	dtype   dtype
	data    []byte
	offsets []uint32
}

func (v *vector) at(i int) []byte {
	if size := v.dtype.size; size > 0 {
		return v.data[i*size : (i+1)*size]
	}
	return v.data[v.offsets[i]:v.offsets[i+1]]
}

// plainVector decodes numbers that lie end to end, or strings that each start with their size.
func plainVector(data []byte, d dtype) vector {
	if d.size > 0 {
		return vector{dtype: d, data: data}
	}
	v := vector{offsets: []uint32{0}}
	for len(data) > 0 {
		var text []byte
		text, data = cutSized(data)
		v.data = append(v.data, text...)
		v.offsets = append(v.offsets, uint32(len(v.data)))
	}
	return v
}

// values reads the values of a page that are not null: a vector, in order or by indices.
type values struct {
	vector
	indices *runs
	used    int // of a vector read in order
}

func (v *values) next() []byte {
	if v.indices != nil {
		i, _ := v.indices.take(1)
		return v.at(i)
	}
	v.used++
	return v.at(v.used - 1)
}

// zeros reads n numbers and counts the zeros.
func (v *values) zeros(n int) (zeros int) {
	if v.indices == nil {
		v.used += n
		return v.dtype.zeros(v.data[(v.used-n)*v.dtype.size : v.used*v.dtype.size])
	}
	for n > 0 {
		i, same := v.indices.take(n)
		zeros += same * v.dtype.zeros(v.at(i))
		n -= same
	}
	return zeros
}

// decodeValues prepares the values of a page that has at most count of them.
func decodeValues(data []byte, e format.Encoding, d dtype, count int, dictionary *vector) (values, error) {
	booleans := vector{dtype: d, data: []byte{0, 1}}
	switch {
	case e == format.Plain && d.kind == 'b':
		return values{vector: booleans, indices: &runs{width: 1, left: 8 * len(data), packed: data}}, nil
	case e == format.RLE && d.kind == 'b':
		return values{vector: booleans, indices: new(newRuns(data[4:], 1))}, nil
	case e == format.Plain:
		return values{vector: plainVector(data, d)}, nil
	case e == format.RLEDictionary, e == format.PlainDictionary: //nolint:staticcheck // older files have it
		if dictionary == nil || data[0] > 32 {
			return values{}, damaged("a page does not fit its dictionary")
		}
		return values{vector: *dictionary, indices: new(newRuns(data[1:], int(data[0])))}, nil
	case e == format.ByteStreamSplit && d.size > 0:
		return values{vector: vector{dtype: d, data: interleave(data, d.size)}}, nil
	case e == format.DeltaBinaryPacked, e == format.DeltaLengthByteArray, e == format.DeltaByteArray:
		v, err := deltaVector(data, e, d, count)
		return values{vector: v}, err
	}
	return values{}, unsupported("the encoding %v", e)
}

// interleave joins streams that hold the first bytes of all numbers, then the second, and so on.
func interleave(streams []byte, size int) []byte {
	n := len(streams) / size
	data := make([]byte, n*size)
	for i := range data {
		data[i] = streams[i%size*n+i/size]
	}
	return data
}

func deltaVector(data []byte, e format.Encoding, d dtype, count int) (v vector, err error) {
	// The library allocates as many values as the third number of the header claims.
	var claimed uint64
	for i, rest := 0, data; i < 3; i++ {
		var n int
		claimed, n = binary.Uvarint(rest)
		rest = rest[n:]
	}
	v.dtype = d
	switch {
	case claimed > uint64(count):
		return v, damaged("a page has more values than levels")
	case e == format.DeltaLengthByteArray:
		v.data, v.offsets, err = new(delta.LengthByteArrayEncoding).DecodeByteArray(nil, data, nil)
	case e == format.DeltaByteArray:
		v.data, v.offsets, err = new(delta.ByteArrayEncoding).DecodeByteArray(nil, data, nil)
	case d.size == 4:
		v.data, err = littleEndian(new(delta.BinaryPackedEncoding).DecodeInt32(nil, data))
	default:
		v.data, err = littleEndian(new(delta.BinaryPackedEncoding).DecodeInt64(nil, data))
	}
	if err != nil {
		return v, damaged("a page does not decode: %v", err)
	}
	v.data = slices.Clip(v.data)
	return v, nil
}

func littleEndian[T int32 | int64](numbers []T, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return binary.Append(nil, binary.LittleEndian, numbers)
}
