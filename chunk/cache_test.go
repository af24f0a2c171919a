package chunk_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/chunk"
)

const blockSize = 64

// A rig is a cache over chunks of two tensors each, which lie apart in a file of random bytes.
type rig struct {
	*chunk.Cache
	t      rapid.TB
	pool   *chunk.Pool
	data   []byte
	chunks []chunk.Chunk
	before func() error // runs before each read, if set
}

func newRig(t rapid.TB, chunks, blocks int, s chunk.Scheduler, private ...chunk.ID) *rig {
	r := &rig{t: t, data: make([]byte, 100*chunks)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(r.data)
	for id := range chunk.ID(chunks) {
		r.chunks = append(r.chunks, chunk.Chunk{Private: slices.Contains(private, id), Tensors: []chunk.Tensor{
			{Name: "weight", Offset: 100*int64(id) + 50, Size: 37}, {Name: "bias", Offset: 100 * int64(id), Size: 13},
		}})
	}
	var err error
	if r.pool, err = chunk.NewPool(blocks, blockSize); err != nil {
		t.Fatal(err)
	}
	if r.Cache, err = chunk.NewCache(r, r.chunks, r.pool, s); err != nil {
		t.Fatal(err)
	}
	return r
}

func (r *rig) ReadAt(p []byte, offset int64) (int, error) {
	if r.before != nil {
		if err := r.before(); err != nil {
			return 0, err
		}
	}
	return bytes.NewReader(r.data).ReadAt(p, offset)
}

func (r *rig) verify(id chunk.ID, lease *chunk.Lease) {
	for _, tensor := range r.chunks[id].Tensors {
		if got, _ := lease.Tensor(tensor.Name); !bytes.Equal(got, r.data[tensor.Offset:][:tensor.Size]) {
			r.t.Errorf("chunk %d has the wrong %s", id, tensor.Name)
		}
	}
}

func (r *rig) acquire(id chunk.ID) *chunk.Lease {
	lease, err := r.Acquire(context.Background(), id)
	r.expect(err, nil)
	r.verify(id, lease)
	return lease
}

func (r *rig) refuses(id chunk.ID, want error) {
	_, err := r.Acquire(context.Background(), id)
	r.expect(err, want)
}

func (r *rig) expect(got, want error) {
	r.t.Helper()
	if !errors.Is(got, want) {
		r.t.Fatalf("got error %v, want %v", got, want)
	}
}

func TestHeldChunksStay(t *testing.T) {
	r := newRig(t, 4, 2, new(chunk.FIFOScheduler), 3)
	first, again, second := r.acquire(0), r.acquire(0), r.acquire(1)
	r.refuses(2, chunk.ErrAllHeld)
	r.expect(r.Prefetch(2), chunk.ErrAllHeld)
	r.acquire(3).Release()

	first.Release()
	first.Release()
	r.refuses(2, chunk.ErrAllHeld) // neither the private block nor the other lease gives way
	if _, ok := first.Tensor("bias"); ok {
		t.Error("a released lease still gives bytes")
	}
	second.Release()
	r.acquire(2).Release()
	r.acquire(3).Release()
	r.verify(0, again)
	if want := (chunk.Stats{Hits: 2, Misses: 4, Evictions: 1, BytesRead: 200}); r.Stats() != want {
		t.Errorf("got %+v, want %+v", r.Stats(), want)
	}

	r.expect(r.Close(), nil)
	r.refuses(0, chunk.ErrClosed)
	r.verify(0, again)
	if again.Release(); r.pool.InUse() != 0 {
		t.Errorf("%d bytes are still in use", r.pool.InUse())
	}
}

func TestAcquireWaitsForAPrefetchThatHasTheLastBlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, gate := newRig(t, 2, 1, new(chunk.FIFOScheduler)), make(chan error)
		r.before = func() error { return <-gate }
		r.expect(r.Prefetch(0), nil) // returns although the read is stuck
		var wg sync.WaitGroup
		wg.Go(func() { r.acquire(1).Release() })
		synctest.Wait()
		close(gate)
		wg.Wait()
		if want := (chunk.Stats{Misses: 1, Evictions: 1, BytesRead: 100}); r.Stats() != want {
			t.Errorf("got %+v, want %+v", r.Stats(), want)
		}
	})
}

func TestCancelledAcquireLeavesTheReadToFinish(t *testing.T) {
	r, gate := newRig(t, 2, 1, new(chunk.FIFOScheduler)), make(chan error)
	r.before = func() error { return <-gate }
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for id := range chunk.ID(2) {
		_, err := r.Acquire(ctx, id)
		r.expect(err, context.Canceled)
	}
	close(gate)
	r.acquire(0).Release()
	if got := r.Stats().BytesRead; got != 50 {
		t.Errorf("read %d bytes, want one chunk", got)
	}
	r.acquire(1).Release()
}

func TestFailedReadsLoseNoBlock(t *testing.T) {
	r := newRig(t, 2, 1, new(chunk.FIFOScheduler))
	r.data = r.data[:160]
	r.expect(r.Prefetch(1), nil)
	r.refuses(1, io.ErrUnexpectedEOF)
	r.acquire(0).Release()
	r.before = func() error { return io.ErrClosedPipe }
	r.refuses(1, io.ErrClosedPipe)
	r.before, r.data = nil, r.data[:200]
	r.acquire(1).Release()
}

func TestConcurrentUse(t *testing.T) {
	const workers, chunks = 6, 12
	r := newRig(t, chunks, 4, new(chunk.FIFOScheduler), 0)
	var wg sync.WaitGroup
	for worker := range uint64(workers) {
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(worker, 0))
			for range 500 {
				id := chunk.ID(rng.IntN(chunks))
				_ = r.Prefetch((id + 1) % chunks)
				if lease, err := r.Acquire(t.Context(), id); err == nil {
					runtime.Gosched()
					r.verify(id, lease)
					lease.Release()
				} else if !errors.Is(err, chunk.ErrAllHeld) {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	r.expect(r.Close(), nil)
	if r.pool.InUse() != 0 || r.Stats().Evictions == 0 {
		t.Errorf("%d bytes in use after %+v", r.pool.InUse(), r.Stats())
	}
}

// fewestMisses tries every eviction.
func fewestMisses(trace, resident []chunk.ID, blocks int) int {
	switch {
	case len(trace) == 0:
		return 0
	case slices.Contains(resident, trace[0]):
		return fewestMisses(trace[1:], resident, blocks)
	case len(resident) < blocks:
		return 1 + fewestMisses(trace[1:], append(slices.Clone(resident), trace[0]), blocks)
	}
	fewest := math.MaxInt
	for i := range resident {
		fewest = min(fewest, 1+fewestMisses(trace[1:], slices.Replace(slices.Clone(resident), i, i+1, trace[0]), blocks))
	}
	return fewest
}

func TestPrefetchSchedulerMissesLeast(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var ids []chunk.ID
		for _, id := range rapid.SliceOfN(rapid.IntRange(0, 4), 6, 11).Draw(t, "trace") {
			ids = append(ids, chunk.ID(id))
		}
		blocks := rapid.IntRange(1, 3).Draw(t, "blocks")
		r := newRig(t, 5, blocks, chunk.NewPrefetchScheduler(slices.Collect(slices.Chunk(ids, 1))))
		for _, id := range ids {
			lease := r.acquire(id)
			r.expect(r.Step(), nil)
			lease.Release()
		}
		if got, want := r.Stats().Misses, fewestMisses(ids, nil, blocks); got != want {
			t.Fatalf("%d misses, but %d would do", got, want)
		}
	})
}

func TestGroup(t *testing.T) {
	var tensors []chunk.Tensor
	for i, size := range []int64{3, 100, 56, 1, 64, 0} {
		tensors = append(tensors, chunk.Tensor{Name: fmt.Sprint(i), Size: size})
	}
	var got []string
	for _, c := range chunk.Group(tensors, blockSize) {
		got = append(got, fmt.Sprint(len(c.Tensors), c.Size(), c.Private))
	}
	if want := []string{"2 64 false", "1 100 true", "1 1 false", "2 64 false"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPool(t *testing.T) {
	pool, _ := chunk.NewPool(1, blockSize)
	first, _ := pool.Public()
	private := pool.Private(5)
	if _, ok := pool.Public(); ok || pool.InUse() != blockSize+5 || len(private.Bytes()) != 5 {
		t.Fatalf("a second public block: %v; %d bytes in use", ok, pool.InUse())
	}
	first.Free()
	second, ok := pool.Public()
	first.Free()
	private.Free()
	if _, third := pool.Public(); !ok || third || len(second.Bytes()) != blockSize || pool.InUse() != blockSize {
		t.Errorf("freeing twice gave away a block in use; %d bytes in use", pool.InUse())
	}
}

func TestRefusals(t *testing.T) {
	r := newRig(t, 1, 1, new(chunk.FIFOScheduler))
	open := func(tensor chunk.Tensor) error {
		_, err := chunk.NewCache(r, []chunk.Chunk{{Tensors: []chunk.Tensor{tensor}}}, r.pool, new(chunk.FIFOScheduler))
		return err
	}
	_, noSize := chunk.NewPool(1, 0)
	for name, err := range map[string]error{
		"empty blocks":    noSize,
		"unknown chunk":   r.Prefetch(1),
		"oversized chunk": open(chunk.Tensor{Size: blockSize + 1}),
		"negative offset": open(chunk.Tensor{Offset: -1}),
	} {
		if err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}
