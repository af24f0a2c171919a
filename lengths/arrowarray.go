package lengths

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// An arrowArray is a place in a record batch. The batch lists a node for each column, depth
// first, and all their buffers in the same order, so the place moves by skipping columns.
type arrowArray struct {
	body       *io.SectionReader
	nodes      []byte // pairs of a length and a null count
	buffers    []byte // pairs of an offset in the body and a size
	variadics  []byte // how many further buffers each column of views has
	compressed bool
	codec      byte
}

const codecLZ4, codecZstd = 0, 1

func newArrowArray(header flatTable, body *io.SectionReader) *arrowArray {
	a := &arrowArray{
		body:      body,
		nodes:     header.structs(batchNodes, 16),
		buffers:   header.structs(batchBuffers, 16),
		variadics: header.structs(batchVariadics, 8),
	}
	if compression, ok := header.table(batchCompression); ok {
		a.compressed, a.codec = true, compression.byte(compressionCodec)
	}
	return a
}

func (a *arrowArray) length() int64 { return int64At(a.nodes, 0) }

// enter moves to a column's first child.
func (a *arrowArray) enter(c *arrowColumn) {
	buffers := int64(c.buffers)
	if c.index != nil {
		buffers = 2
	} else if c.kind == typeBinaryView || c.kind == typeStringView {
		buffers, a.variadics = buffers+int64At(a.variadics, 0), a.variadics[8:]
	}
	a.nodes, a.buffers = a.nodes[16:], a.buffers[16*buffers:]
}

// skip moves to the column after c.
func (a *arrowArray) skip(c *arrowColumn) {
	a.enter(c)
	if c.index == nil {
		for _, child := range c.children {
			a.skip(child)
		}
	}
}

// scan visits the cells of the column that the place is at.
func (a *arrowArray) scan(c *arrowColumn, zeros bool, visit func(*cell) error) error {
	switch c.content {
	case aNumber:
		return a.scanNumbers(c.dtype, visit)
	case aText:
		return a.scanStrings(c, visit)
	}
	return a.scanLists(c, zeros, visit)
}

// each visits the cells as fill makes them, and marks the null ones.
func (a *arrowArray) each(visit func(*cell) error, fill func(*cell) error) error {
	valid := a.validity()
	defer valid.close()
	var c cell
	for range a.length() {
		c.null = valid != nil && !valid.bit()
		if err := fill(&c); err != nil {
			return err
		}
		if err := visit(&c); err != nil {
			return err
		}
	}
	return nil
}

func (a *arrowArray) scanNumbers(d dtype, visit func(*cell) error) error {
	numbers := a.open(1)
	defer numbers.close()
	return a.each(visit, func(c *cell) error {
		c.raw = numbers.next(d.size)
		return nil
	})
}

func (a *arrowArray) scanLists(c *arrowColumn, zeros bool, visit func(*cell) error) error {
	items := *a
	items.enter(c)
	var start int64
	nextEnd := func() int64 { return start + int64(c.listSize) }
	if c.kind != typeFixedList {
		offsets := a.open(1)
		defer offsets.close()
		nextEnd = offsets.offsets(c.kind == typeLargeList)
		start = nextEnd()
	}

	countZeros := func(int64) int { return 0 }
	if item := c.children[0]; zeros && (item.index != nil || item.kind == typeNull) {
		return unsupported("a mask of dictionary-encoded or untyped items")
	} else if zeros {
		valid, flags := items.validity(), items.open(1)
		defer valid.close()
		defer flags.close()
		countZeros = func(n int64) int { return flags.zeros(c.dtype, valid, n) }
	}
	countZeros(start) // items before the first row belong to none

	return a.each(visit, func(row *cell) error {
		end := nextEnd()
		if start < 0 || end < start || end > items.length() {
			return damaged("the offsets of %s are out of order", subject(c.name))
		}
		row.tally, start = tally{int(end - start), countZeros(end - start)}, end
		return nil
	})
}

func (a *arrowArray) scanStrings(c *arrowColumn, visit func(*cell) error) error {
	index := a.open(1)
	defer index.close()
	if c.kind == typeBinaryView || c.kind == typeStringView {
		return a.scanViews(index, visit)
	}
	text := a.open(2)
	defer text.close()
	nextEnd := index.offsets(c.kind == typeLargeBinary || c.kind == typeLargeString)
	start := nextEnd()
	text.appendTo(nil, start)
	return a.each(visit, func(row *cell) error {
		end := nextEnd()
		if end < start {
			return damaged("the offsets of %s are out of order", subject(c.name))
		}
		row.raw, start = text.appendTo(row.raw[:0], end-start), end
		return nil
	})
}

// scanViews reads strings as Polars writes them. A view is a size and then either the
// string, or its first four bytes, a buffer's number and an offset.
func (a *arrowArray) scanViews(views *arrowBuffer, visit func(*cell) error) error {
	texts := map[uint32][]byte{}
	return a.each(visit, func(row *cell) error {
		view := views.next(16)
		size := binary.LittleEndian.Uint32(view)
		if row.null || size <= 12 {
			row.raw = view[4:][:min(size, 12)]
			return nil
		}
		number, offset := binary.LittleEndian.Uint32(view[8:]), binary.LittleEndian.Uint32(view[12:])
		if texts[number] == nil {
			b := a.open(2 + int(number))
			defer b.close()
			text, err := io.ReadAll(b.r)
			if err != nil {
				return damaged("a buffer does not decompress")
			}
			texts[number], _ = cut(text, len(text))
		}
		row.raw = texts[number][offset:][:size]
		return nil
	})
}

// An arrowBuffer streams one buffer. Its methods panic, for guard, if it ends too soon.
type arrowBuffer struct {
	r    *bufio.Reader
	bits uint // the rest of a byte read by bit, under a 1 that marks the end
	lz4  *lz4.Reader
	zstd *zstd.Decoder
}

const arrowWindow = 64 << 10

var arrowBufferPool = sync.Pool{New: func() any {
	return &arrowBuffer{r: bufio.NewReaderSize(nil, arrowWindow)}
}}

// validity opens the bitmap of values that are not null. It is nil if none is.
func (a *arrowArray) validity() *arrowBuffer {
	if int64At(a.nodes, 1) == 0 {
		return nil
	}
	return a.open(0)
}

// open starts on the column's i-th buffer. A compressed one begins with its full size, or
// with -1 if it was left as it is.
func (a *arrowArray) open(i int) *arrowBuffer {
	offset, size := int64At(a.buffers, 2*i), int64At(a.buffers, 2*i+1)
	if offset < 0 || size < 0 || size > a.body.Size()-offset {
		panic("a buffer lies outside its record batch")
	}
	b := arrowBufferPool.Get().(*arrowBuffer)
	var r io.Reader = io.NewSectionReader(a.body, offset, size)
	var prefix [8]byte
	if a.compressed && size > 0 {
		if _, err := io.ReadFull(r, prefix[:]); err != nil || binary.LittleEndian.Uint64(prefix[:]) != math.MaxUint64 {
			r = b.decompress(r, a.codec)
		}
	}
	b.r.Reset(r)
	b.bits = 0
	return b
}

func (b *arrowBuffer) decompress(r io.Reader, codec byte) io.Reader {
	switch codec {
	case codecLZ4:
		if b.lz4 == nil {
			b.lz4 = lz4.NewReader(nil)
		}
		b.lz4.Reset(r)
		return b.lz4
	case codecZstd:
		if b.zstd == nil {
			b.zstd, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1)) // a valid option
		}
		_ = b.zstd.Reset(r) // fails only once closed
		return b.zstd
	}
	panic("its compression is not known")
}

func (b *arrowBuffer) close() {
	if b != nil {
		arrowBufferPool.Put(b)
	}
}

// next returns n bytes, at most arrowWindow, that are valid until the next call.
func (b *arrowBuffer) next(n int) []byte {
	data, err := b.r.Peek(n)
	if err != nil {
		panic("a buffer is too short, or does not decompress")
	}
	_, _ = b.r.Discard(n) // they are buffered
	return data
}

func (b *arrowBuffer) appendTo(data []byte, n int64) []byte {
	for ; n > 0; n -= arrowWindow {
		data = append(data, b.next(int(min(n, arrowWindow)))...)
	}
	return data
}

func (b *arrowBuffer) bit() bool {
	if b.bits <= 1 {
		b.bits = 1<<8 | uint(b.next(1)[0])
	}
	set := b.bits&1 == 1
	b.bits >>= 1
	return set
}

// offsets returns a function that reads the next offset.
func (b *arrowBuffer) offsets(large bool) func() int64 {
	d := dtype{kind: 'i', size: 4}
	if large {
		d.size = 8
	}
	return func() int64 { return d.signed(b.next(d.size)) }
}

// zeros reads n items, and counts those that are zero, false or null.
func (b *arrowBuffer) zeros(d dtype, valid *arrowBuffer, n int64) (zeros int) {
	if d.kind != 'b' && valid == nil {
		for left := n * int64(d.size); left > 0; left -= arrowWindow {
			zeros += d.zeros(b.next(int(min(left, arrowWindow))))
		}
		return zeros
	}
	for range n {
		var set bool
		if d.kind == 'b' {
			set = b.bit()
		} else {
			set = d.zeros(b.next(d.size)) == 0
		}
		if null := valid != nil && !valid.bit(); null || !set {
			zeros++
		}
	}
	return zeros
}
