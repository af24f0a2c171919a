package chunk

import (
	"errors"
	"fmt"
	"io"
	"iter"
)

// alignment is that of each tensor in its block. It suits any type of element.
const alignment = 8

// A Tensor is a named range of a file.
type Tensor struct {
	Name         string
	Offset, Size int64
}

// A Chunk is a group of tensors that share a block. They need not be adjacent in the file.
type Chunk struct {
	Tensors []Tensor
	Private bool // it gets a block of its own size, and stays there once it is loaded
}

// Group fills chunks of at most blockSize bytes with the tensors, which are best given in the
// order of their use. A tensor that no block could hold becomes a private chunk.
func Group(tensors []Tensor, blockSize int64) []Chunk {
	var chunks []Chunk
	open, used := -1, int64(0)
	for _, t := range tensors {
		if t.Size > blockSize {
			chunks = append(chunks, Chunk{Tensors: []Tensor{t}, Private: true})
			continue
		}
		if open < 0 || aligned(used)+t.Size > blockSize {
			open, used, chunks = len(chunks), 0, append(chunks, Chunk{})
		}
		chunks[open].Tensors, used = append(chunks[open].Tensors, t), aligned(used)+t.Size
	}
	return chunks
}

// Size returns the bytes that the chunk needs, with each tensor at a multiple of 8.
func (c Chunk) Size() (size int64) {
	for start, t := range c.layout() {
		size = start + t.Size
	}
	return size
}

// layout yields each tensor with its start in the block.
func (c Chunk) layout() iter.Seq2[int64, Tensor] {
	return func(yield func(int64, Tensor) bool) {
		var start int64
		for _, t := range c.Tensors {
			if !yield(start, t) {
				return
			}
			start = aligned(start + t.Size)
		}
	}
}

func (c Chunk) read(file io.ReaderAt, block []byte) error {
	for start, t := range c.layout() {
		if n, err := file.ReadAt(block[start:start+t.Size], t.Offset); int64(n) < t.Size {
			if err == nil || errors.Is(err, io.EOF) {
				err = io.ErrUnexpectedEOF
			}
			return fmt.Errorf("chunk: reading %q, %d bytes at offset %d: %w", t.Name, t.Size, t.Offset, err)
		}
	}
	return nil
}

func aligned(offset int64) int64 { return (offset + alignment - 1) / alignment * alignment }
