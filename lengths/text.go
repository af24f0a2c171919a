package lengths

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"sync"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

const (
	blanks    = " \t\r\n"
	bom       = "\ufeff"
	dosEnd    = "\x1a"    // ^Z, which DOS programs end a file with
	pieceSize = 512 << 10 // stays in a core's cache between being read and parsed
)

// decodeText turns the stream into UTF-8 with no byte-order mark and \n in its line ends.
func (in *input) decodeText() {
	if enc := wideEncoding(in.head); enc != nil {
		in.readFrom(enc.NewDecoder().Reader(in.stream))
	}
	for in.starts(bom) {
		in.skip(len(bom))
	}
	if bytes.IndexByte(in.head, '\n') < 0 && bytes.IndexByte(bytes.TrimRight(in.head, "\r"), '\r') >= 0 {
		in.readFrom(carriageReturns{in.stream})
	}
}

// wideEncoding recognises UTF-16 and UTF-32 by their mark, and UTF-16 also by the zero
// bytes in its first two characters.
func wideEncoding(head []byte) encoding.Encoding {
	start := string(head[:min(len(head), 4)])
	has := func(a, b int) bool {
		return len(start) == 4 && start[a]|start[a+2] == 0 && min(start[b], start[b+2]) >= '\t'
	}
	switch {
	case start == "\xff\xfe\x00\x00":
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)
	case start == "\x00\x00\xfe\xff":
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)
	case bytes.HasPrefix(head, []byte("\xff\xfe")), has(1, 0):
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	case bytes.HasPrefix(head, []byte("\xfe\xff")), has(0, 1):
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	}
	return nil
}

// carriageReturns reads a file whose lines end in \r alone, as Excel's "Macintosh" CSV does.
type carriageReturns struct{ r io.Reader }

func (c carriageReturns) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	for i, b := range p[:n] {
		if b == '\r' {
			p[i] = '\n'
		}
	}
	return n, err
}

// A piece is text that holds whole rows, and becomes a block.
type piece struct {
	text []byte
	last bool
}

var buffers = sync.Pool{New: func() any { return new([pieceSize]byte) }}

func (p piece) release() {
	if cap(p.text) == pieceSize {
		buffers.Put((*[pieceSize]byte)(p.text[:pieceSize]))
	}
}

// pieces cuts a stream where rows end. wholeRows says how many bytes at the start of some
// text are whole rows. An error comes after the last whole row, and is placed there.
func pieces(r io.Reader, wholeRows func(text []byte) int) iter.Seq2[piece, error] {
	return func(yield func(piece, error) bool) {
		text := newBuffer(nil)
		for {
			var err error
			if text, err = fill(r, text); errors.Is(err, io.EOF) {
				yield(piece{text, true}, nil)
				return
			}
			end := wholeRows(text)
			if end == 0 && len(text) > maxRowBytes {
				yield(piece{}, at(0, errRowTooLarge))
				return
			}
			next := newBuffer(text[end:])
			if end > 0 && !yield(piece{text: text[:end]}, nil) {
				return
			}
			if err != nil {
				yield(piece{}, at(0, readFailure(err)))
				return
			}
			text = next
		}
	}
}

// newBuffer copies the start of a row to a buffer with room for more.
func newBuffer(start []byte) []byte {
	if len(start) <= pieceSize/2 {
		return append(buffers.Get().(*[pieceSize]byte)[:0], start...)
	}
	return append(make([]byte, 0, min(4*len(start), maxRowBytes+1)), start...)
}

// fill reads up to the buffer's capacity. Unlike io.ReadFull, it keeps the end of a stream
// apart from a decompressor's io.ErrUnexpectedEOF.
func fill(r io.Reader, buf []byte) (_ []byte, err error) {
	for len(buf) < cap(buf) && err == nil {
		var n int
		n, err = r.Read(buf[len(buf):cap(buf)])
		buf = buf[:len(buf)+n]
	}
	return buf, err
}

func wholeLines(text []byte) int { return bytes.LastIndexByte(text, '\n') + 1 }

// eachLine fills a block from a piece that has a row on each line that is not blank.
// parse adds the row to the block.
func eachLine(p piece, b *block, parse func(line []byte) error) error {
	defer p.release()
	b.lines.total = bytes.Count(p.text, []byte("\n"))
	b.lengths = make([]int32, 0, b.lines.total+1)
	for number, text := 0, p.text; len(text) > 0; number++ {
		var line []byte
		if line, text = nextLine(text); len(line) == 0 {
			continue
		}
		row := len(b.lengths)
		if err := parse(line); err != nil {
			return at(number, err)
		}
		if len(b.lengths) > row {
			b.lines.note(row, number)
		}
	}
	if len(b.lengths) < cap(b.lengths)-1 {
		b.lengths = append([]int32(nil), b.lengths...) // blank lines take no memory
	}
	return nil
}

// nextLine returns the first line, less the blanks around it, and the text after it.
// Files joined by cat have byte-order marks at the starts of lines.
func nextLine(text []byte) (line, rest []byte) {
	line, rest, _ = bytes.Cut(text, []byte("\n"))
	if n := len(line); n > 0 && (line[0] <= ' ' || line[0] == bom[0] || line[n-1] <= ' ') {
		line = bytes.Trim(line, blanks+bom+dosEnd)
	}
	return line, rest
}
