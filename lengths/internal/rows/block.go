package rows

import (
	"encoding/binary"

	"github.com/lockstep/lockstep/internal/random"
)

// A Block is a run of rows from one file.
type Block struct {
	Lengths  []int32
	Groups   []int32
	Unmasked bool // some length is that of a token list with no mask
	Packed   bool // its rows have seq_lengths
	Lines    LineIndex
	Err      error

	Tokenized int           // rows that could have entered the sample, because they hold tokens
	keys      random.Source // of its rows, for the sampler
}

// A LineIndex remembers on which line of a block each row starts. Most files have a row
// on every line, so it records only the exceptions.
type LineIndex struct {
	Total int    // lines in the block
	jumps []byte // varint pairs: rows and lines since the jump before
	row   int    // the row of the last jump
	line  int    // and its line
}

// Note records the line of a row. Both count from 0, and rows come in order.
func (x *LineIndex) Note(row, line int) {
	if row-x.row != line-x.line {
		x.jumps = binary.AppendUvarint(x.jumps, uint64(row-x.row))
		x.jumps = binary.AppendUvarint(x.jumps, uint64(line-x.line))
		x.row, x.line = row, line
	}
}

// LineOf returns the line on which a row starts.
func (x *LineIndex) LineOf(row int) int {
	line := 0
	for rest := x.jumps; len(rest) > 0; {
		rows, n := binary.Uvarint(rest)
		lines, m := binary.Uvarint(rest[n:])
		if int(rows) > row {
			break
		}
		row, line, rest = row-int(rows), line+int(lines), rest[n+m:]
	}
	return line + row
}
