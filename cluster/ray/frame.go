package ray

import (
	"bytes"
	"encoding/binary"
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
	kindTurn    = 't' // down: this page ends here; up: it has been read
	kindClaim   = 'c' // up: the claim, as JSON
	kindWaiting = 'w' // down: why the claim waits
	kindAnswer  = 'a' // down: the answer, as JSON
	kindOpen    = 'o' // up: connect a stream to the agent and port in the payload; down: done
	kindData    = 'd' // bytes of a stream
	kindCredit  = '+' // a data frame has been passed on, so another may be sent
	kindClose   = 'x' // a stream has ended; down, with the reason if it failed
)

const headerSize = 9

func (f frame) appendTo(b []byte) []byte {
	b = append(b, f.kind)
	b = binary.BigEndian.AppendUint32(b, f.number)
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.payload)))
	return append(b, f.payload...)
}

// parsePage returns the frames of a page, without the turn that ends it. A page that lacks one
// is a placeholder, or was cut short on the way.
func parsePage(page []byte) (frames []frame, complete bool) {
	for len(page) >= headerSize {
		kind, number, size := page[0], binary.BigEndian.Uint32(page[1:]), binary.BigEndian.Uint32(page[5:])
		if page = page[headerSize:]; uint64(size) > uint64(len(page)) {
			break
		}
		if kind == kindTurn {
			return frames, true
		}
		// A copy, or one frame of a stalled stream would keep its whole page in memory.
		frames = append(frames, frame{kind, number, bytes.Clone(page[:size])})
		page = page[size:]
	}
	return nil, false
}
