package rendezvous

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"

	"github.com/lockstep/lockstep/launch/internal/rendezvous/transport"
)

// An envelope is a message as it is sent: one line of JSON.
type envelope[B any] struct {
	Kind string
	Body B
}

func encode(m message) []byte {
	line, err := json.Marshal(envelope[message]{m.kind(), m})
	if err != nil {
		panic(err) // Messages hold only plain data, so this is a bug.
	}
	return line
}

// decode reads a message, which must have the same type as one of the allowed messages.
func decode(line []byte, allowed []message) (message, error) {
	var e envelope[json.RawMessage]
	if err := json.Unmarshal(line, &e); err != nil {
		return nil, fmt.Errorf("it sent a message that cannot be read: %w", err)
	}
	i := slices.IndexFunc(allowed, func(m message) bool { return m.kind() == e.Kind })
	if i < 0 {
		return nil, fmt.Errorf("it sent a message of the unexpected kind %.40q", e.Kind)
	}
	body := reflect.New(reflect.TypeOf(allowed[i]))
	if err := json.Unmarshal(e.Body, body.Interface()); err != nil {
		return nil, fmt.Errorf("it sent a %s message that cannot be read: %w", e.Kind, err)
	}
	return body.Elem().Interface().(message), nil
}

// receiveBuffer is how many messages can wait while their receiver is busy. While there is room, the
// connection goes on reading keepalives, and so does not take the other end for lost.
const receiveBuffer = 64

// A connection carries messages between the host and one member.
type connection struct {
	lines *transport.Conn
	// received is closed when the connection is lost. Only then may err be read, which says why.
	received <-chan message
	err      error
}

// newConnection starts to receive messages. A message that is not among the allowed ones ends the connection.
func newConnection(lines *transport.Conn, allowed []message) *connection {
	received := make(chan message, receiveBuffer)
	c := &connection{lines: lines, received: received}
	go func() {
		defer close(received)
		defer lines.Abort()
		c.err = c.receiveAll(received, allowed)
	}()
	return c
}

func (c *connection) receiveAll(received chan<- message, allowed []message) error {
	for {
		line, err := c.lines.Receive()
		if err != nil {
			return err
		}
		m, err := decode(line, allowed)
		if err != nil {
			return err
		}
		received <- m
	}
}

// send never blocks.
func (c *connection) send(m message) { c.lines.Send(encode(m)) }

// close returns once all messages have been written.
func (c *connection) close() { c.lines.Close() }

// trySend sends a value to a channel, unless the channel is full.
func trySend[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}
