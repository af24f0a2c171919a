// Package source opens files and pipes, decompresses them, and cuts their text into pieces.
package source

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
	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// StdinPath stands for standard input.
const StdinPath = "-"

const headSize = 256 << 10 // how much of a file decides its format

// An Input is the content of a file, decompressed.
type Input struct {
	Stream  *bufio.Reader
	Head    []byte   // the start of the stream, until the stream is read
	Whole   bool     // the head is all there is
	Disk    *os.File // the same content for random access; nil if piped or compressed
	Size    int64    // of disk
	Stored  int64    // bytes that the file takes as it is stored; 0 for a pipe
	closers []func()
}

// Open opens a path, or stdin for "-". What is stored is read through wrap.
func Open(path string, stdin io.Reader, wrap func(io.Reader) io.Reader) (*Input, error) {
	in := new(Input)
	stored := stdin
	if path != StdinPath {
		disk, err := os.Open(path)
		if err != nil {
			return nil, fault.OfOpen(err)
		}
		in.closers = append(in.closers, func() { disk.Close() })
		if info, err := disk.Stat(); err == nil && info.Mode().IsRegular() {
			in.Disk, in.Size, in.Stored = disk, info.Size(), info.Size()
		}
		stored = disk
	} else if stored == nil {
		return nil, errors.New("there is none: Options.Stdin is nil")
	}
	in.readFrom(wrap(stored))
	if err := in.decompress(); err != nil {
		in.Close()
		return nil, fault.OfRead(err)
	}
	return in, nil
}

// Close frees all that the input holds.
func (in *Input) Close() {
	for _, c := range in.closers {
		c()
	}
}

// readFrom makes r the stream. An error within the head comes back when the stream gets
// there, so that the rows before it give it a place.
func (in *Input) readFrom(r io.Reader) {
	in.Stream = bufio.NewReaderSize(&sticky{r: r}, headSize)
	var err error
	in.Head, err = in.Stream.Peek(headSize)
	in.Whole = errors.Is(err, io.EOF)
}

// Starts reports whether the content begins with some bytes.
func (in *Input) Starts(magic string) bool { return bytes.HasPrefix(in.Head, []byte(magic)) }

// Skip moves past n bytes of the head.
func (in *Input) Skip(n int) {
	in.Head = in.Head[n:]
	_, _ = in.Stream.Discard(n) // they are buffered
}

func (in *Input) decompress() error {
	var r io.Reader
	switch {
	case in.Starts("\x1f\x8b"):
		z, err := gzip.NewReader(in.Stream)
		if err != nil {
			return err
		}
		r = z
	case in.Starts("\x28\xb5\x2f\xfd"), in.Starts("\x50\x2a\x4d\x18"): // pzstd starts with a skippable frame
		z, err := zstd.NewReader(in.Stream, zstd.WithDecoderMaxWindow(1<<31)) // zstd --long=31
		if err != nil {
			return err
		}
		in.closers = append([]func(){z.Close}, in.closers...)
		r = z
	case in.Starts("BZh") && bytes.HasPrefix(in.Head[min(4, len(in.Head)):], []byte("1AY&SY")):
		r = bzip2.NewReader(in.Stream)
	default:
		return nil
	}
	in.Disk = nil
	in.readFrom(r)
	return nil
}

// Spool gives a piped or compressed input random access, through a temporary file.
func (in *Input) Spool() error {
	if in.Disk != nil {
		return nil
	}
	const fix = "save the data as an uncompressed file, or point TMPDIR at a directory with room for it"
	disk, err := os.CreateTemp("", "lockstep-")
	if err != nil {
		return hint.With(fmt.Errorf("this format needs a temporary copy: %w", err), fix)
	}
	os.Remove(disk.Name()) // its space goes back on close, however the process ends
	in.closers = append(in.closers, func() { disk.Close() })
	in.Disk = disk
	in.Size, err = io.Copy(struct{ io.Writer }{disk}, in.Stream)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && pathErr.Op == "write" {
		return hint.With(fmt.Errorf("this format needs a temporary copy: %w", err), fix)
	} else if err != nil {
		return fault.OfRead(err)
	}
	return nil
}

// Mapped returns the whole input as memory, until it is closed.
func (in *Input) Mapped() ([]byte, error) {
	if err := in.Spool(); err != nil {
		return nil, err
	}
	data, err := unix.Mmap(int(in.Disk.Fd()), 0, int(in.Size), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, hint.With(fmt.Errorf("cannot map the file: %w", err), "copy it to a local disk, or pipe it in")
	}
	in.closers = append(in.closers, func() { _ = unix.Munmap(data) })
	return data, nil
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
