package lengths

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	stdinPath = "-"
	headSize  = 256 << 10 // how much of a file decides its format
)

// An input is the content of a file, decompressed.
type input struct {
	stream  *bufio.Reader
	head    []byte   // the start of the stream, until the stream is read
	whole   bool     // the head is all there is
	disk    *os.File // the same content for random access; nil if piped or compressed
	size    int64    // of disk
	stored  int64    // bytes that the file takes as it is stored; 0 for a pipe
	closers []func()
}

func (f *file) open() (*input, error) {
	in := new(input)
	source := f.Stdin
	if f.path != stdinPath {
		disk, err := os.Open(f.path)
		if err != nil {
			return nil, openFailure(err)
		}
		in.closers = append(in.closers, func() { disk.Close() })
		if info, err := disk.Stat(); err == nil && info.Mode().IsRegular() {
			in.disk, in.size, in.stored = disk, info.Size(), info.Size()
		}
		source = disk
	} else if source == nil {
		return nil, errors.New("there is none: Options.Stdin is nil")
	}
	in.readFrom(metered{source, f})
	if err := in.decompress(); err != nil {
		in.close()
		return nil, readFailure(err)
	}
	return in, nil
}

// openFailure drops the path from a system error, since every message starts with it.
func openFailure(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return hint.With(err, "check the path and its permissions")
}

func (in *input) close() {
	for _, c := range in.closers {
		c()
	}
}

// readFrom makes r the stream. An error within the head comes back when the stream gets
// there, so that the rows before it give it a place.
func (in *input) readFrom(r io.Reader) {
	in.stream = bufio.NewReaderSize(&sticky{r: r}, headSize)
	var err error
	in.head, err = in.stream.Peek(headSize)
	in.whole = errors.Is(err, io.EOF)
}

func (in *input) starts(magic string) bool { return bytes.HasPrefix(in.head, []byte(magic)) }

// skip moves past n bytes of the head.
func (in *input) skip(n int) {
	in.head = in.head[n:]
	_, _ = in.stream.Discard(n) // they are buffered
}

func (in *input) decompress() error {
	var r io.Reader
	switch {
	case in.starts("\x1f\x8b"):
		z, err := gzip.NewReader(in.stream)
		if err != nil {
			return err
		}
		r = z
	case in.starts("\x28\xb5\x2f\xfd"), in.starts("\x50\x2a\x4d\x18"): // pzstd starts with a skippable frame
		z, err := zstd.NewReader(in.stream, zstd.WithDecoderMaxWindow(1<<31)) // zstd --long=31
		if err != nil {
			return err
		}
		in.closers = append([]func(){z.Close}, in.closers...)
		r = z
	case in.starts("BZh") && bytes.HasPrefix(in.head[min(4, len(in.head)):], []byte("1AY&SY")):
		r = bzip2.NewReader(in.stream)
	default:
		return nil
	}
	in.disk = nil
	in.readFrom(r)
	return nil
}

// spool gives a piped or compressed input random access, through a temporary file.
func (in *input) spool() error {
	if in.disk != nil {
		return nil
	}
	const fix = "save the data as an uncompressed file, or point TMPDIR at a folder with room for it"
	disk, err := os.CreateTemp("", "lockstep-")
	if err != nil {
		return hint.With(fmt.Errorf("this format needs a temporary copy: %w", err), fix)
	}
	os.Remove(disk.Name()) // its space goes back on close, however the process ends
	in.closers = append(in.closers, func() { disk.Close() })
	in.disk = disk
	in.size, err = io.Copy(struct{ io.Writer }{disk}, in.stream)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op == "write" {
		return hint.With(fmt.Errorf("this format needs a temporary copy: %w", err), fix)
	} else if err != nil {
		return readFailure(err)
	}
	return nil
}

// metered reports a file's progress as it is read, and ends reads that are not wanted.
type metered struct {
	r io.Reader
	f *file
}

func (m metered) Read(p []byte) (int, error) {
	if m.f.stopped() {
		return 0, errStopped
	}
	n, err := m.r.Read(p)
	m.f.advance(int64(n))
	return n, err
}

// sticky repeats a reader's first error, which a bufio.Reader hands out only once.
type sticky struct {
	r   io.Reader
	err error
}

func (s *sticky) Read(p []byte) (n int, err error) {
	if s.err == nil {
		n, s.err = s.r.Read(p)
	}
	return n, s.err
}
