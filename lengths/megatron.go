package lengths

import (
	"bytes"
	"encoding/binary"
)

const megatronMagic = "MMIDIDX\x00\x00"

// readMegatron reads the index of a Megatron data set, with a row for each sequence.
// After the header come an int32 length and an int64 offset for each sequence, then the
// int64 sequence numbers at which documents start.
func readMegatron(f *file, in *input) error {
	if err := f.bare(); err != nil {
		return err
	}
	var header struct {
		Magic     [len(megatronMagic)]byte
		Version   uint64
		TokenType uint8
		Sequences uint64
		Documents uint64
	}
	if err := binary.Read(bytes.NewReader(in.head), binary.LittleEndian, &header); err != nil {
		return errCut
	}
	if header.Version != 1 {
		return damaged("Megatron index version %d is not known", header.Version)
	}
	if header.Sequences > maxRows || header.Documents > maxRows {
		return errTooManyRows
	}
	if err := in.spool(); err != nil {
		return err
	}
	start := int64(binary.Size(header))
	if in.size < start+int64(12*header.Sequences+8*header.Documents) {
		return errCut
	}
	return readPacked(f, in, start, int(header.Sequences), dtype{kind: 'i', size: 4})
}
