package chunk

import (
	"fmt"
	"math"
	"sync"
)

// A Pool hands out blocks of memory. It is safe for concurrent use.
type Pool struct {
	blockSize int64

	mu    sync.Mutex
	free  [][]byte
	inUse int64
}

// A Block is memory from a [Pool]. Its bytes may be left over from an earlier use.
type Block struct {
	pool   *Pool
	bytes  []byte
	public bool
}

// NewPool allocates so many public blocks of the given size.
func NewPool(blocks int, blockSize int64) (*Pool, error) {
	if blocks < 0 || blockSize < 1 || int64(blocks) > math.MaxInt/blockSize {
		return nil, fmt.Errorf("chunk: a pool cannot have %d blocks of %d bytes", blocks, blockSize)
	}
	p := &Pool{blockSize: blockSize, free: make([][]byte, blocks)}
	for i := range p.free {
		p.free[i] = make([]byte, blockSize)
	}
	return p, nil
}

// BlockSize returns the size of a public block.
func (p *Pool) BlockSize() int64 { return p.blockSize }

// InUse returns the bytes of all blocks, public and private, that have not been freed.
func (p *Pool) InUse() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inUse
}

// Public takes a public block. It reports false if none is free.
func (p *Pool) Public() (*Block, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.free) - 1
	if last < 0 {
		return nil, false
	}
	b := &Block{p, p.free[last], true}
	p.free, p.inUse = p.free[:last], p.inUse+p.blockSize
	return b, true
}

// Private allocates a block of exactly this size, beside the public ones.
func (p *Pool) Private(size int64) *Block {
	b := &Block{p, make([]byte, size), false}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inUse += size
	return b
}

// Bytes returns the block's memory, or nil once it is freed.
func (b *Block) Bytes() []byte { return b.bytes }

// Free gives the block back. Freeing it again changes nothing.
func (b *Block) Free() {
	p := b.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.public && b.bytes != nil {
		p.free = append(p.free, b.bytes)
	}
	p.inUse -= int64(len(b.bytes))
	b.bytes = nil
}
