package chunk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
)

// Errors of a [Cache].
var (
	ErrAllHeld = errors.New("chunk: every public block is held; release a chunk or use a larger pool")
	ErrClosed  = errors.New("chunk: the cache is closed")
)

// maxTensorSize keeps sums of sizes within 64 bits.
const maxTensorSize = 1 << 46

// A Cache serves the chunks of a file from the blocks of a pool. It is safe for concurrent use.
type Cache struct {
	file   io.ReaderAt
	chunks []Chunk
	pool   *Pool
	reads  sync.WaitGroup

	mu        sync.Mutex
	scheduler Scheduler // has the public chunks that are loaded and not held
	entries   []*entry  // by ID; nil unless resident or on its way
	loading   []*entry  // the public ones that are on their way
	stats     Stats
	closed    bool
}

// An entry is one stay of a chunk in a block.
type entry struct {
	id     ID
	block  *Block
	holds  int
	loaded bool
	done   chan struct{} // closed when the read has ended, well or with err
	err    error
}

// Stats count what a [Cache] has done.
type Stats struct {
	Hits      int   // acquisitions of a chunk that was resident or on its way
	Misses    int   // acquisitions that had to start a read
	Evictions int   // chunks that gave way to another
	BytesRead int64 // by reads that succeeded, including prefetches
}

// NewCache returns an empty cache, in which a chunk's ID is its index. The cache resets the
// scheduler and has it to itself from then on. It does not close the file.
func NewCache(file io.ReaderAt, chunks []Chunk, pool *Pool, scheduler Scheduler) (*Cache, error) {
	chunks = slices.Clone(chunks)
	for id, c := range chunks {
		for _, t := range c.Tensors {
			if t.Offset < 0 || t.Size < 0 || t.Size > maxTensorSize {
				return nil, fmt.Errorf("chunk: %q cannot have %d bytes at offset %d", t.Name, t.Size, t.Offset)
			}
		}
		if !c.Private && c.Size() > pool.BlockSize() {
			return nil, fmt.Errorf("chunk: chunk %d needs %d bytes and a block has %d; make it private or the blocks larger",
				id, c.Size(), pool.BlockSize())
		}
		chunks[id].Tensors = slices.Clone(c.Tensors)
	}
	scheduler.Reset()
	return &Cache{file: file, chunks: chunks, pool: pool, scheduler: scheduler, entries: make([]*entry, len(chunks))}, nil
}

// Acquire returns a chunk's bytes, reading them if need be, and holds them in place until the
// lease is released. It waits for reads but never for a release: if every public block is held
// it fails with [ErrAllHeld].
func (c *Cache) Acquire(ctx context.Context, id ID) (*Lease, error) {
	for {
		e, busy, err := c.hold(id)
		if err != nil {
			return nil, err
		}
		if e == nil {
			if err := wait(ctx, busy.done); err != nil {
				return nil, err
			}
			continue
		}
		if err = wait(ctx, e.done); err == nil {
			err = e.err
		}
		lease := &Lease{cache: c, entry: e}
		if err != nil {
			lease.Release()
			return nil, err
		}
		return lease, nil
	}
}

// Prefetch starts to read a chunk in the background, evicting another if need be, and returns
// at once. It fails with [ErrAllHeld] if every block is held or being filled. If the read fails,
// the next [Cache.Acquire] tries again and reports why.
func (c *Cache) Prefetch(id ID) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, _, err := c.fetch(id)
	return err
}

// Step advances the scheduler. Call it once a step's chunks are acquired: from then on the
// scheduler looks to later steps only, and might evict one that this step has yet to acquire.
func (c *Cache) Step() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.scheduler.Step()
}

// Stats returns the counts so far.
func (c *Cache) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats
}

// Close waits for the reads under way and gives the blocks back to the pool.
// A lease stays valid, and its block follows when it is released. The error is always nil.
func (c *Cache) Close() error {
	c.mu.Lock()
	c.closed = true
	for _, e := range c.entries {
		if e != nil {
			c.settle(e)
		}
	}
	c.mu.Unlock()
	c.reads.Wait()
	return nil
}

// hold returns the chunk's entry, held. If there is no block for it now but a prefetch is
// filling one that nobody holds, it returns that entry as busy, to wait for.
func (c *Cache) hold(id ID) (e, busy *entry, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, started, err := c.fetch(id)
	if err != nil {
		if i := slices.IndexFunc(c.loading, func(e *entry) bool { return e.holds == 0 }); i >= 0 && errors.Is(err, ErrAllHeld) {
			return nil, c.loading[i], nil
		}
		return nil, nil, err
	}
	if started {
		c.stats.Misses++
	} else {
		c.stats.Hits++
	}
	e.holds++
	c.scheduler.Remove(id)
	return e, nil, nil
}

// fetch returns the chunk's entry, and starts a read if it has none. The lock is held.
func (c *Cache) fetch(id ID) (e *entry, started bool, err error) {
	switch {
	case c.closed:
		return nil, false, ErrClosed
	case id < 0 || int(id) >= len(c.chunks):
		return nil, false, fmt.Errorf("chunk: no chunk %d among %d", id, len(c.chunks))
	case c.entries[id] != nil:
		return c.entries[id], false, nil
	}
	e = &entry{id: id, done: make(chan struct{})}
	if c.chunks[id].Private {
		e.block = c.pool.Private(c.chunks[id].Size())
	} else if e.block = c.publicBlock(); e.block != nil {
		c.loading = append(c.loading, e)
	} else {
		return nil, false, ErrAllHeld
	}
	c.entries[id] = e
	c.reads.Go(func() { c.load(e) })
	return e, true, nil
}

// publicBlock returns a free block, evicting a chunk for it if need be, or nil. The lock is held.
func (c *Cache) publicBlock() *Block {
	if block, ok := c.pool.Public(); ok {
		return block
	}
	victim, ok := c.scheduler.Top()
	if !ok {
		return nil
	}
	block := c.entries[victim].block
	c.scheduler.Remove(victim)
	c.entries[victim] = nil
	c.stats.Evictions++
	return block
}

func (c *Cache) load(e *entry) {
	chunk := c.chunks[e.id]
	err := chunk.read(c.file, e.block.Bytes())

	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(e.done)
	c.loading = slices.DeleteFunc(c.loading, func(other *entry) bool { return other == e })
	if e.err = err; err != nil {
		c.drop(e)
		return
	}
	for _, t := range chunk.Tensors {
		c.stats.BytesRead += t.Size
	}
	e.loaded = true
	c.settle(e)
}

// settle makes a chunk evictable if nothing uses its block. The lock is held.
func (c *Cache) settle(e *entry) {
	switch {
	case !e.loaded || e.holds > 0:
	case c.closed:
		c.drop(e)
	case !c.chunks[e.id].Private:
		c.scheduler.Add(e.id)
	}
}

func (c *Cache) drop(e *entry) {
	c.scheduler.Remove(e.id)
	c.entries[e.id] = nil
	e.block.Free()
}

func wait(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// A Lease holds a chunk in its block. Several may hold the same chunk.
type Lease struct {
	cache    *Cache
	entry    *entry
	released bool
}

// Tensor returns the bytes of one of the chunk's tensors. They must not be changed, nor used
// after the release. It reports false if the chunk has no such tensor or the lease is released.
func (l *Lease) Tensor(name string) ([]byte, bool) {
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	for start, t := range l.cache.chunks[l.entry.id].layout() {
		if t.Name == name && !l.released {
			return l.entry.block.Bytes()[start : start+t.Size : start+t.Size], true
		}
	}
	return nil, false
}

// Release lets the chunk be evicted once no other lease holds it. Releasing again changes nothing.
func (l *Lease) Release() {
	l.cache.mu.Lock()
	defer l.cache.mu.Unlock()
	if !l.released {
		l.released = true
		l.entry.holds--
		l.cache.settle(l.entry)
	}
}
