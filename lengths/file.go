package lengths

import (
	"errors"
	"sync"
	"sync/atomic"
)

// A file is one input on its way to blocks. A format's reader runs on one goroutine and
// adds the blocks in order, reading each itself or leaving it to a worker.
type file struct {
	*job
	path     string
	lined    bool // places in it are lines, and not rows
	blocks   []*block
	warnings []string

	running sync.WaitGroup
	done    atomic.Int64 // bytes reported to the meter
	stop    func()       // records that the file has a fault
	stopped func() bool  // whether further blocks would be thrown away
}

// errStopped ends a reader whose rows are no longer wanted. It is never the first fault.
var errStopped = errors.New("stopped")

func (f *file) name() string {
	if f.path == stdinPath {
		return "standard input"
	}
	return f.path
}

func (f *file) read() {
	in, err := f.open()
	if err == nil {
		defer in.close()
		err = f.sniff(in)(f, in)
	}
	if err != nil {
		f.fail(f.newBlock(), err)
	}
	f.running.Wait()
	if in != nil {
		f.advance(max(0, in.stored-f.done.Load())) // the bytes that the reader could skip
	}
}

func (f *file) newBlock() *block {
	b := new(block)
	f.blocks = append(f.blocks, b)
	return b
}

// spawn adds a block for a worker to fill, and waits until one is free.
func (f *file) spawn(fill func(*block) error) error {
	if f.stopped() {
		return errStopped
	}
	b := f.newBlock()
	f.workers <- struct{}{}
	f.running.Go(func() {
		if err := fill(b); err != nil {
			f.fail(b, err)
		}
		<-f.workers
	})
	return nil
}

func (f *file) fail(b *block, err error) {
	b.err = err
	f.stop()
}

func (f *file) advance(bytes int64) {
	f.done.Add(bytes)
	f.meter.advance(bytes)
}
