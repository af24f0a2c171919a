package mirror

import (
	"context"
	"io"
	"runtime"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"
)

// blockSize is large enough to make system calls cheap, and small enough to stay in cache
// between reading, hashing and writing.
const blockSize = 256 << 10

var blocks = sync.Pool{New: func() any { return new([blockSize]byte) }}

// checksumSize is that of XXH3-128. It only has to catch accidents, as TLS authenticates the
// data, and SHA-256 would take over a third of a copy's processor time.
const checksumSize = 16

// pump copies exactly size bytes and returns their checksum.
func pump(ctx context.Context, w io.Writer, r io.Reader, size int64) ([]byte, error) {
	buffer := blocks.Get().(*[blockSize]byte)
	defer blocks.Put(buffer)
	hash := xxh3.New()
	for ; size > 0; size -= blockSize {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		block := buffer[:min(size, blockSize)]
		if _, err := io.ReadFull(r, block); err != nil {
			return nil, err
		}
		if _, err := io.MultiWriter(hash, w).Write(block); err != nil {
			return nil, err
		}
	}
	sum := hash.Sum128().Bytes()
	return sum[:], nil
}

// checksums calls sum for the given files, a few at a time, and returns the results by
// position in the manifest.
func (m manifest) checksums(files set, sum func(i int) ([]byte, error)) ([][]byte, error) {
	sums := make([][]byte, len(m))
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(min(runtime.GOMAXPROCS(0), 8))
	for i := range m {
		if files.has(i) && failed.Err() == nil {
			group.Go(func() (err error) {
				sums[i], err = sum(i)
				return err
			})
		}
	}
	return sums, group.Wait()
}
