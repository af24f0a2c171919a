// Package packed reads binary numbers that lie end to end, for .npy and Megatron.
package packed

import (
	"encoding/binary"
	"io"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Read reads count numbers, from byte offset on, as the file's lengths. Its blocks
// are adjacent parts of one slice, so that joining them copies nothing.
func Read(f *rows.File, in *source.Input, offset int64, count int, d Dtype) error {
	size := int64(d.Size)
	if in.Disk != nil && in.Size-offset < int64(count)*size {
		return fault.At(int((in.Size-offset)/size), fault.ErrCut)
	}
	lengths := make([]int32, count)
	if in.Disk == nil {
		if err := d.read(lengths, in.Stream); err != nil {
			return err
		}
		f.NewBlock().Lengths = lengths
		return nil
	}

	const rowsPerPart = 1 << 20
	for start := 0; start < count; start += rowsPerPart {
		part := lengths[start:min(start+rowsPerPart, count)]
		section := io.NewSectionReader(in.Disk, offset, int64(len(part))*size)
		offset += section.Size()
		err := f.Spawn(func(b *rows.Block) error {
			defer f.Advance(section.Size())
			b.Lengths = part
			return d.read(part, section)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// read fills lengths from r, checking each chunk while it is in the cache.
func (d Dtype) read(lengths []int32, r io.Reader) error {
	scratch := source.Buffers.Get().(*[source.PieceSize]byte)
	defer source.Buffers.Put(scratch)
	row := 0
	for chunk := range slices.Chunk(lengths, source.PieceSize/8) {
		raw := scratch[:len(chunk)*d.Size]
		if d == nativeInt32 {
			raw = unsafe.Slice((*byte)(unsafe.Pointer(&chunk[0])), len(raw))
		}
		if n, err := io.ReadFull(r, raw); err != nil {
			return fault.At(row+n/d.Size, fault.OfRead(err))
		}
		if !d.convertCommon(chunk, raw) {
			for i := range chunk {
				var err error
				if chunk[i], err = d.Length(raw[i*d.Size:]); err != nil {
					return fault.At(row+i, err)
				}
			}
		}
		row += len(chunk)
	}
	return nil
}

// convertCommon converts the two dtypes that most files have with no branch a row.
// It reports false for other dtypes, and if some number is no length.
func (d Dtype) convertCommon(lengths []int32, raw []byte) bool {
	switch d {
	case nativeInt32: // raw is lengths
		var all int32
		for _, length := range lengths {
			all |= length
		}
		return all >= 0
	case Dtype{'i', 8, false}:
		var all uint64
		for i := range lengths {
			v := binary.LittleEndian.Uint64(raw[8*i:])
			lengths[i], all = int32(v), all|v
		}
		return all <= fault.MaxLength
	}
	return false
}
