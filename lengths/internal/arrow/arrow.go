// Package arrow reads Arrow streams and files, through arrow-go.
package arrow

import (
	"errors"
	"io"
	"slices"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/ipc"
	"github.com/apache/arrow-go/v18/arrow/memory"
	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/columnar"
	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A file starts with its magic, and so does every message of a stream.
const (
	FileMagic   = "ARROW1"
	StreamMagic = "\xff\xff\xff\xff"
)

// Read reads an Arrow IPC stream or file. It is mapped, so tokens are never touched unless
// they are compressed.
func Read(f *rows.File, in *source.Input) (err error) {
	defer fault.Guard(&err)
	open := openStream
	if in.Starts(FileMagic) {
		open = openFile
	}
	data, err := in.Mapped()
	if err != nil {
		return err
	}
	records, err := open(data,
		ipc.WithAllocator(allocator{memory.DefaultAllocator}), ipc.WithBodySizeLimit(0), ipc.WithEnsureNativeEndian(false))
	if err != nil {
		return fault.OfLibrary(err)
	}
	if !records.Schema().IsNativeEndian() {
		return fault.Unsupported("Arrow of the other byte order")
	}
	var names []string
	for _, field := range records.Schema().Fields() {
		names = append(names, field.Name)
	}
	return columnar.Read(f, names, func(yield func(columnar.Batch, error) bool) {
		for {
			record, err := records.Read()
			if errors.Is(err, io.EOF) {
				return
			}
			if err != nil {
				yield(columnar.Batch{}, fault.OfLibrary(err))
				return
			}
			if !yield(newBatch(record)) {
				return
			}
		}
	})
}

type recordReader interface {
	Schema() *arrow.Schema
	Read() (arrow.RecordBatch, error)
}

func openStream(data []byte, options ...ipc.Option) (recordReader, error) {
	return ipc.NewReaderFromMessageReader(&messages{data, views{}}, options...)
}

func openFile(data []byte, options ...ipc.Option) (recordReader, error) {
	if err := checkFooter(data); err != nil {
		return nil, err
	}
	return ipc.NewMappedFileReader(data, options...)
}

func newBatch(record arrow.RecordBatch) (columnar.Batch, error) {
	record.Retain() // past the reader's next call; the garbage collector frees it
	count := int(record.NumRows())
	if count < 0 || slices.ContainsFunc(record.Columns(), func(a arrow.Array) bool { return a.Len() != count }) {
		return columnar.Batch{}, fault.Damaged("a record batch and its columns differ in length")
	}
	one := columnar.Batch{Rows: count}
	one.Open = func(i int, needs columnar.Needs) columnar.Cursor { return newCursor(record.Column(i), needs) }
	for _, a := range record.Columns() {
		one.Bytes += int64(a.Data().SizeInBytes())
	}
	return one, nil
}

// messages is the rest of a stream. Unlike arrow-go's own reader, it copies no message's body.
type messages struct {
	rest  []byte
	views views
}

func (*messages) Retain()  {}
func (*messages) Release() {}

func (m *messages) Message() (*ipc.Message, error) {
	metadata, rest, err := cutMetadata(m.rest, m.views)
	switch {
	case err != nil:
		return nil, err
	case len(metadata) == 0 && len(rest) > 0:
		return nil, hint.With(errors.New("the file goes on after its Arrow stream"), "give each stream a file of its own")
	case len(metadata) == 0:
		return nil, io.EOF
	}
	header := memory.NewBufferBytes(metadata)
	size := ipc.NewMessage(header, new(memory.Buffer)).BodyLen()
	if size < 0 || size > int64(len(rest)) {
		return nil, fault.ErrCut
	}
	m.rest = rest[size:]
	return ipc.NewMessage(header, memory.NewBufferBytes(rest[:size:size])), nil
}

// An allocator asks the system whether it would give a large buffer, since a Go program cannot
// survive a refusal. arrow-go reports the panic as an error.
type allocator struct{ memory.Allocator }

func (a allocator) Allocate(size int) []byte {
	if size > 1<<28 {
		trial, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
		if err != nil {
			panic(hint.With(hint.Errorf("a compressed buffer claims %d bytes: %w", size, err),
				"if the file is not damaged, save it uncompressed or in smaller batches"))
		}
		_ = unix.Munmap(trial) // which was just mapped
	}
	return a.Allocator.Allocate(size)
}
