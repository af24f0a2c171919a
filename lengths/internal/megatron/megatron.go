// Package megatron reads the indexes of Megatron datasets.
package megatron

import (
	"bytes"
	"encoding/binary"

	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/packed"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Magic starts an index.
const Magic = "MMIDIDX\x00\x00"

// Read reads the index of a Megatron dataset, with a row for each sequence.
// After the header come an int32 length and an int64 offset for each sequence, then the
// int64 sequence numbers at which documents start.
func Read(f *rows.File, in *source.Input) error {
	if err := f.Bare(); err != nil {
		return err
	}
	var header struct {
		Magic     [len(Magic)]byte
		Version   uint64
		TokenType uint8
		Sequences uint64
		Documents uint64
	}
	if err := binary.Read(bytes.NewReader(in.Head), binary.LittleEndian, &header); err != nil {
		return fault.ErrCut
	}
	if header.Version != 1 {
		return fault.Damaged("Megatron index version %d is not known", header.Version)
	}
	if header.Sequences > fault.MaxRows || header.Documents > fault.MaxRows {
		return fault.ErrTooManyRows
	}
	if err := in.Spool(); err != nil {
		return err
	}
	start := int64(binary.Size(header))
	if in.Size < start+int64(12*header.Sequences+8*header.Documents) {
		return fault.ErrCut
	}
	return packed.Read(f, in, start, int(header.Sequences), packed.Dtype{Kind: 'i', Size: 4})
}
