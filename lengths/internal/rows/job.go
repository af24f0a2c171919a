// Package rows runs the readers in parallel, and gathers their rows in blocks.
package rows

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/random"
	"github.com/lockstep/lockstep/lengths/internal/column"
)

// A Job is what the files of one call to Read share.
type Job struct {
	column.Request
	workers chan struct{} // one token for each block being read
	meter   *meter
	Groups  groupNumbers
	sampler *sampler
}

// NewJob prepares to read the files at some paths. The sample is drawn if the request asks for tokens.
func NewJob(paths []string, r column.Request, sample SampleOptions, progress func(done, total int64)) *Job {
	return &Job{
		Request: r, workers: make(chan struct{}, runtime.GOMAXPROCS(0)),
		meter: newMeter(paths, progress), sampler: newSampler(sample),
	}
}

// Sampled returns the sample, in no order, once all files are read.
func (j *Job) Sampled() []*Sampled { return j.sampler.kept }

// ReadAll reads several files at once, since a compressed file is a serial stream.
// A fault stops the files after it; those before it may still hold an earlier one.
func (j *Job) ReadAll(ctx context.Context, paths []string, read func(*File) error) []*File {
	var (
		files       []*File
		running     sync.WaitGroup
		open        = make(chan struct{}, cap(j.workers))
		firstFailed atomic.Int64
	)
	firstFailed.Store(int64(len(paths)))
	for i, path := range paths {
		open <- struct{}{}
		f := &File{Job: j, Path: path, keys: random.Source(j.sampler.Seed).Fork(uint64(i))}
		f.stopped = func() bool { return firstFailed.Load() <= int64(i) || ctx.Err() != nil }
		f.stop = func() { lower(&firstFailed, int64(i)) }
		if f.stopped() {
			break
		}
		files = append(files, f)
		running.Go(func() {
			if err := read(f); err != nil {
				f.Fail(f.NewBlock(), err)
			}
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
