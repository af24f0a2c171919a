package lengths

import (
	"encoding/binary"
	"sync"
)

// A block is a run of rows from one file.
type block struct {
	lengths  []int32
	groups   []int32
	unmasked bool // some length is that of a token list with no mask
	lines    lineIndex
	err      error
}

// A placed error is about one row of a block, or one line in a file of lines.
type placed struct {
	error
	offset int // from the start of the block
}

func (p placed) Unwrap() error { return p.error }

// at places err, which may be nil.
func at(offset int, err error) error {
	if err == nil {
		return nil
	}
	return placed{err, offset}
}

// A lineIndex remembers on which line of a block each row starts. Most files have a row
// on every line, so it records only the exceptions.
type lineIndex struct {
	total int    // lines in the block
	jumps []byte // varint pairs: rows and lines since the jump before
	row   int    // the row of the last jump
	line  int    // and its line
}

// note records the line of a row. Both count from 0, and rows come in order.
func (x *lineIndex) note(row, line int) {
	if row-x.row != line-x.line {
		x.jumps = binary.AppendUvarint(x.jumps, uint64(row-x.row))
		x.jumps = binary.AppendUvarint(x.jumps, uint64(line-x.line))
		x.row, x.line = row, line
	}
}

func (x *lineIndex) lineOf(row int) int {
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

// groupNumbers gives each value of the group column a number. Integers go by their
// decimal text, so that 7 in Parquet and in CSV are one group.
type groupNumbers struct {
	mu      sync.Mutex
	byValue map[string]int32
}

func (g *groupNumbers) of(value []byte) int32 {
	g.mu.Lock()
	defer g.mu.Unlock()
	number, ok := g.byValue[string(value)]
	if !ok {
		if g.byValue == nil {
			g.byValue = make(map[string]int32)
		}
		number = int32(len(g.byValue))
		g.byValue[string(value)] = number
	}
	return number
}

// renumber counts groups from 0 in the order of their first rows, whichever worker met
// them first.
func (g *groupNumbers) renumber(groups []int32) {
	rank := make([]int32, len(g.byValue)) // from 1; 0 is a group not yet met
	var met int32
	for i, number := range groups {
		if rank[number] == 0 {
			met++
			rank[number] = met
		}
		groups[i] = rank[number] - 1
	}
}
