package rows

import (
	"bytes"

	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// EachLine fills a block from a piece that has a row on each line that is not blank.
// parse adds the row to the block.
func EachLine(p source.Piece, b *Block, parse func(line []byte) error) error {
	defer p.Release()
	b.Lines.Total = bytes.Count(p.Text, []byte("\n"))
	b.Lengths = make([]int32, 0, b.Lines.Total+1)
	for number, text := 0, p.Text; len(text) > 0; number++ {
		var line []byte
		if line, text = source.NextLine(text); len(line) == 0 {
			continue
		}
		row := len(b.Lengths)
		if err := parse(line); err != nil {
			return fault.At(number, err)
		}
		if len(b.Lengths) > row {
			b.Lines.Note(row, number)
		}
	}
	if len(b.Lengths) < cap(b.Lengths)-1 {
		b.Lengths = append([]int32(nil), b.Lengths...) // blank lines take no memory
	}
	return nil
}
