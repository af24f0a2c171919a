package rows

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/random"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A File is one input on its way to blocks. A format's reader runs on one goroutine and
// adds the blocks in order, reading each itself or leaving it to a worker.
type File struct {
	*Job
	Path     string
	Lined    bool // places in it are lines, and not rows
	Blocks   []*Block
	Warnings []string

	keys    random.Source // from which each block's keys derive
	running sync.WaitGroup
	done    atomic.Int64 // bytes reported to the meter
	stop    func()       // records that the file has a fault
	stopped func() bool  // whether further blocks would be thrown away
}

// errStopped ends a reader whose rows are no longer wanted. It is never the first fault.
var errStopped = errors.New("stopped")

// Name is what messages call the file.
func (f *File) Name() string {
	if f.Path == source.StdinPath {
		return "standard input"
	}
	return f.Path
}

// Finish waits for the workers, and reports the bytes that the reader could skip.
func (f *File) Finish(size int64) {
	f.running.Wait()
	f.Advance(max(0, size-f.done.Load()))
}

// NewBlock adds a block for the reader itself to fill.
func (f *File) NewBlock() *Block {
	b := &Block{keys: f.keys.Fork(uint64(len(f.Blocks)))}
	f.Blocks = append(f.Blocks, b)
	return b
}

// Spawn adds a block for a worker to fill, and waits until one is free.
func (f *File) Spawn(fill func(*Block) error) error {
	if f.stopped() {
		return errStopped
	}
	b := f.NewBlock()
	f.workers <- struct{}{}
	f.running.Go(func() {
		if err := fill(b); err != nil {
			f.Fail(b, err)
		}
		<-f.workers
	})
	return nil
}

// Fail records a fault in a block, which ends the reading.
func (f *File) Fail(b *Block, err error) {
	b.Err = err
	f.stop()
}

// Advance reports that so many more bytes are done.
func (f *File) Advance(bytes int64) {
	f.done.Add(bytes)
	f.meter.advance(bytes)
}

// Metered reports the file's progress as r is read, and ends reads that are not wanted.
func (f *File) Metered(r io.Reader) io.Reader { return meteredReader{r, f} }

type meteredReader struct {
	r io.Reader
	f *File
}

func (m meteredReader) Read(p []byte) (int, error) {
	if m.f.stopped() {
		return 0, errStopped
	}
	n, err := m.r.Read(p)
	m.f.Advance(int64(n))
	return n, err
}
