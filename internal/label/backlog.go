package label

import (
	"encoding/binary"
	"fmt"
	"os"
)

const (
	blockSize  = 1 << 20 // how much of a backlog is held in memory
	maxBacklog = 1 << 30 // and on disk
)

// A block is a run of entries: a stream, a length of four bytes, and so much text.
type block []byte

func (b block) with(stream Stream, text []byte) block {
	return append(binary.LittleEndian.AppendUint32(append(b, byte(stream)), uint32(len(text))), text...)
}

func (b block) all(yield func(Stream, []byte) bool) {
	for len(b) > 0 {
		end := 5 + binary.LittleEndian.Uint32(b[1:])
		if !yield(Stream(b[0]), b[5:end]) {
			return
		}
		b = b[end:]
	}
}

// A backlog is the lines that a slow reader has yet to take. Beyond one block it waits in a
// file, which is emptied whenever the reader catches up. What that cannot hold is counted.
type backlog struct {
	room   int64
	newest block

	file        *os.File
	sizes       []int // of the blocks in the file
	front, back int64
	lost        int // bytes since the reader was last told
}

func (b *backlog) add(stream Stream, lines []byte) {
	if len(b.newest) >= blockSize {
		if !b.spill() {
			b.lost += len(lines)
			return
		}
		b.newest = b.newest[:0]
	}
	b.admitLoss()
	b.newest = b.newest.with(stream, lines)
}

func (b *backlog) spill() bool {
	if b.file == nil {
		file, err := os.CreateTemp("", "lockstep-output-")
		if err != nil {
			return false
		}
		b.file, _ = file, os.Remove(file.Name()) // so that it goes with this process
	}
	if b.back+int64(len(b.newest)) > b.room {
		return false
	}
	if _, err := b.file.WriteAt(b.newest, b.back); err != nil {
		return false
	}
	b.sizes, b.back = append(b.sizes, len(b.newest)), b.back+int64(len(b.newest))
	return true
}

func (b *backlog) admitLoss() {
	if b.lost > 0 {
		b.newest = b.newest.with(Stderr, fmt.Appendf(nil, "warning: left out %d bytes of output that came faster than it was read\n", b.lost))
		b.lost = 0
	}
}

// take removes the oldest block, which is empty if nothing waits.
func (b *backlog) take() (oldest block) {
	for len(b.sizes) > 0 {
		oldest = make(block, b.sizes[0])
		_, err := b.file.ReadAt(oldest, b.front)
		b.sizes, b.front = b.sizes[1:], b.front+int64(len(oldest))
		if len(b.sizes) == 0 {
			b.front, b.back, _ = 0, 0, b.file.Truncate(0) // which only frees the space sooner
		}
		if err == nil {
			return oldest
		}
		b.lost += len(oldest)
	}
	b.admitLoss()
	oldest, b.newest = b.newest, nil
	return oldest
}

func (b *backlog) close() error {
	if b.file == nil {
		return nil
	}
	return b.file.Close()
}
