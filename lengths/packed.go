package lengths

import (
	"encoding/binary"
	"io"
	"slices"
	"unsafe"
)

// readPacked reads rows numbers, from byte offset on, as the file's lengths. Its blocks
// are adjacent parts of one slice, so that joining them copies nothing.
func readPacked(f *file, in *input, offset int64, rows int, d dtype) error {
	size := int64(d.size)
	if in.disk != nil && in.size-offset < int64(rows)*size {
		return at(int((in.size-offset)/size), errCut)
	}
	lengths := make([]int32, rows)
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
