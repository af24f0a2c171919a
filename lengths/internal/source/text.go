package source

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"sync"

	"github.com/lockstep/lockstep/internal/text"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// Characters that may surround a row, and the size of a piece.
const (
	Blanks    = " \t\r\n"
	BOM       = "\ufeff"
	DOSEnd    = "\x1a"    // ^Z, which DOS programs end a file with
	PieceSize = 512 << 10 // stays in a core's cache between being read and parsed
)

// DecodeText turns the stream into UTF-8 with \n in its line ends.
func (in *Input) DecodeText() {
	in.readFrom(text.Decode(in.Stream))
	if bytes.IndexByte(in.Head, '\n') < 0 && bytes.IndexByte(bytes.TrimRight(in.Head, "\r"), '\r') >= 0 {
		in.readFrom(carriageReturns{in.Stream})
	}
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

// A Piece is text that holds whole rows, and becomes a block.
type Piece struct {
	Text []byte
	Last bool
}

// Buffers holds arrays of [PieceSize] bytes.
var Buffers = sync.Pool{New: func() any { return new([PieceSize]byte) }}

// Release gives the piece's memory back.
func (p Piece) Release() {
	if cap(p.Text) == PieceSize {
		Buffers.Put((*[PieceSize]byte)(p.Text[:PieceSize]))
	}
}

// Pieces cuts a stream where rows end. wholeRows says how many bytes at the start of some
// text are whole rows. An error comes after the last whole row, and is placed there.
func Pieces(r io.Reader, wholeRows func(text []byte) int) iter.Seq2[Piece, error] {
	return func(yield func(Piece, error) bool) {
		text := newBuffer(nil)
		for {
			var err error
			if text, err = fill(r, text); errors.Is(err, io.EOF) {
				yield(Piece{text, true}, nil)
				return
			}
			end := wholeRows(text)
			if end == 0 && len(text) > fault.MaxRowBytes {
				yield(Piece{}, fault.At(0, fault.ErrRowTooLarge))
				return
			}
			next := newBuffer(text[end:])
			if end > 0 && !yield(Piece{Text: text[:end]}, nil) {
				return
			}
			if err != nil {
				yield(Piece{}, fault.At(0, fault.OfRead(err)))
				return
			}
			text = next
		}
	}
}

// newBuffer copies the start of a row to a buffer with room for more.
func newBuffer(start []byte) []byte {
	if len(start) <= PieceSize/2 {
		return append(Buffers.Get().(*[PieceSize]byte)[:0], start...)
	}
	return append(make([]byte, 0, min(4*len(start), fault.MaxRowBytes+1)), start...)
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

// WholeLines is for [Pieces], in a format with a row a line.
func WholeLines(text []byte) int { return bytes.LastIndexByte(text, '\n') + 1 }

// NextLine returns the first line, less the blanks around it, and the text after it.
// Files joined by cat have byte-order marks at the starts of lines.
func NextLine(text []byte) (line, rest []byte) {
	line, rest, _ = bytes.Cut(text, []byte("\n"))
	if n := len(line); n > 0 && (line[0] <= ' ' || line[0] == BOM[0] || line[n-1] <= ' ') {
		line = bytes.Trim(line, Blanks+BOM+DOSEnd)
	}
	return line, rest
}

// FirstLine returns the first line that is neither blank nor a comment, and the text after it.
func FirstLine(text []byte) (line, rest []byte) {
	for rest = text; len(rest) > 0; {
		if line, rest = NextLine(rest); len(line) > 0 && !IsComment(line) {
			return line, rest
		}
	}
	return nil, nil
}

// IsComment recognises the header lines of numpy.savetxt.
func IsComment(line []byte) bool { return bytes.HasPrefix(line, []byte("# ")) }
