package lengths

import (
	"encoding/binary"
	"io"
	"math"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/hugepage"
)

// A dtype is a kind of fixed-size number, described as NumPy does.
type dtype struct {
	kind      byte // i, u or f
	size      int
	bigEndian bool
}

var nativeInt32 = dtype{'i', 4, binary.NativeEndian.Uint16([]byte{0, 1}) == 1}

// readPacked reads rows numbers, from byte offset on, as the file's lengths. Its blocks
// are adjacent parts of one slice, so that joining them copies nothing.
func readPacked(f *file, in *input, offset int64, rows int, d dtype) error {
	size := int64(d.size)
	if in.disk != nil && in.size-offset < int64(rows)*size {
		return at(int((in.size-offset)/size), errCut)
	}
	lengths := hugepage.Make(rows)
	if in.disk == nil {
		if err := d.read(lengths, in.stream); err != nil {
			return err
		}
		f.newBlock().lengths = lengths
		return nil
	}

	const rowsPerPart = 1 << 20
	for start := 0; start < rows; start += rowsPerPart {
		part := lengths[start:min(start+rowsPerPart, rows)]
		section := io.NewSectionReader(in.disk, offset, int64(len(part))*size)
		offset += section.Size()
		err := f.spawn(func(b *block) error {
			defer f.advance(section.Size())
			b.lengths = part
			return d.read(part, section)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// read fills lengths from r, checking each chunk while it is in the cache.
func (d dtype) read(lengths []int32, r io.Reader) error {
	scratch := buffers.Get().(*[pieceSize]byte)
	defer buffers.Put(scratch)
	row := 0
	for chunk := range slices.Chunk(lengths, pieceSize/8) {
		raw := scratch[:len(chunk)*d.size]
		if d == nativeInt32 {
			raw = unsafe.Slice((*byte)(unsafe.Pointer(&chunk[0])), len(raw))
		}
		if n, err := io.ReadFull(r, raw); err != nil {
			return at(row+n/d.size, readFailure(err))
		}
		if !d.convertCommon(chunk, raw) {
			for i := range chunk {
				var err error
				if chunk[i], err = d.length(raw[i*d.size:]); err != nil {
					return at(row+i, err)
				}
			}
		}
		row += len(chunk)
	}
	return nil
}

// convertCommon converts the two dtypes that most files have with no branch a row.
// It reports false for other dtypes, and if some number is no length.
func (d dtype) convertCommon(lengths []int32, raw []byte) bool {
	switch d {
	case nativeInt32: // raw is lengths
		var all int32
		for _, length := range lengths {
			all |= length
		}
		return all >= 0
	case dtype{'i', 8, false}:
		var all uint64
		for i := range lengths {
			v := binary.LittleEndian.Uint64(raw[8*i:])
			lengths[i], all = int32(v), all|v
		}
		return all <= maxLength
	}
	return false
}

// length converts the number that starts raw.
func (d dtype) length(raw []byte) (int32, error) {
	var bits uint64
	for i, b := range raw[:d.size] {
		if d.bigEndian {
			i = d.size - 1 - i
		}
		bits |= uint64(b) << (8 * i)
	}
	switch unused := 64 - 8*d.size; {
	case d.kind == 'u':
		return toLength(bits)
	case d.kind == 'i':
		return toLength(int64(bits<<unused) >> unused)
	case d.size == 4:
		return toLength(float64(math.Float32frombits(uint32(bits))))
	}
	return toLength(math.Float64frombits(bits))
}
