package lengths

import (
	"context"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
)

// Options say what to read. The zero value finds the column and takes the train split.
type Options struct {
	// Column holds each row's tokens or its length. Columns joined by "+" are added up.
	Column string
	// Split is the part to read of a folder that has several.
	Split string
	// GroupColumn holds the integers or strings that fill [Table.Groups].
	GroupColumn string
	// Stdin is read for the path "-".
	Stdin io.Reader
	// Progress is told how many bytes of input are done, one call at a time.
	// The total is -1 when a pipe hides it.
	Progress func(done, total int64)
}

// Read returns the rows of the given files, folders and globs, in that order.
// An error names the file and the place of the first fault.
func Read(ctx context.Context, paths []string, opts Options) (*Table, error) {
	found, err := resolve(paths, opts.Split)
	if err != nil {
		return nil, err
	}
	j := &job{
		Options: opts,
		workers: make(chan struct{}, runtime.GOMAXPROCS(0)),
		meter:   newMeter(found.files, opts.Progress),
	}
	files := j.readAll(ctx, found.files)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return j.assemble(files, found.warnings)
}

// A job is what the files of one call to Read share.
type job struct {
	Options
	workers chan struct{} // one token for each block being read
	meter   *meter
	groups  groupNumbers
}

// readAll reads several files at once, since a compressed file is a serial stream.
// A fault stops the files after it; those before it may still hold an earlier one.
func (j *job) readAll(ctx context.Context, paths []string) []*file {
	var (
		files       []*file
		running     sync.WaitGroup
		open        = make(chan struct{}, cap(j.workers))
		firstFailed atomic.Int64
	)
	firstFailed.Store(int64(len(paths)))
	for i, path := range paths {
		open <- struct{}{}
		f := &file{job: j, path: path}
		f.stopped = func() bool { return firstFailed.Load() <= int64(i) || ctx.Err() != nil }
		f.stop = func() { lower(&firstFailed, int64(i)) }
		if f.stopped() {
			break
		}
		files = append(files, f)
		running.Go(func() {
			f.read()
			<-open
		})
	}
	running.Wait()
	return files
}

// lower sets x to the smaller of itself and v.
func lower(x *atomic.Int64, v int64) {
	for old := x.Load(); v < old && !x.CompareAndSwap(old, v); {
		old = x.Load()
	}
}
