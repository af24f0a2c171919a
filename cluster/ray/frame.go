package ray

import (
	"encoding/binary"
	"errors"
	"io"
)

// A frame is one message on the link. Its encoding is its kind, its number and the length of
// its payload, in 1, 4 and 4 big-endian bytes, and then the payload. lockstep_shim/link.py is
// the other half.
type frame struct {
	kind    byte
	number  uint32 // of a stream, or for kindTurn of a page
	payload []byte
}

const (
	kindBeat    = 'b' // up: the driver lives
	kindTurn    = 't' // down: this page of the log is full; up: it has been read
	kindClaim   = 'c' // up: the claim, as JSON
	kindWaiting = 'w' // down: why the claim waits
	kindAnswer  = 'a' // down: the answer, as JSON
	kindOpen    = 'o' // up: connect a stream to the agent and port in the payload; down: done
	kindData    = 'd' // bytes of a stream
	kindCredit  = '+' // a data frame has been passed on, so another may be sent
	kindClose   = 'x' // a stream has ended; down, with the reason if it failed
)

const (
	headerSize = 9
	maxPayload = 16 << 20
)

var errGarbled = errors.New("the log is garbled")

func (f frame) appendTo(b []byte) []byte {
	b = append(b, f.kind)
	b = binary.BigEndian.AppendUint32(b, f.number)
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.payload)))
	return append(b, f.payload...)
}

func readFrame(r io.Reader) (frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return frame{}, err
	}
	size := binary.BigEndian.Uint32(header[5:])
	if size > maxPayload {
		return frame{}, errGarbled
	}
	f := frame{header[0], binary.BigEndian.Uint32(header[1:]), make([]byte, size)}
	_, err := io.ReadFull(r, f.payload)
	return f, err
}
