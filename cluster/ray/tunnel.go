package ray

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
)

// Each end of a stream may have a window of data frames under way, of at most chunkSize bytes
// each. That bounds memory, and keeps a stalled stream from holding up the others.
const (
	window    = 256
	chunkSize = 32 << 10
)

// A tunnel carries connections to a job's agents over its link, which it runs from the first
// dial on. lockstep_shim/relay.py is the other half.
type tunnel struct {
	link *link

	ctx     context.Context // ends with the tunnel, for the reason that its streams report
	end     context.CancelCauseFunc
	started sync.Once
	running sync.WaitGroup

	mu      sync.Mutex
	streams map[uint32]*stream
	dialled uint32
}

// A stream is the tunnel's side of one connection.
type stream struct {
	number  uint32
	inbox   chan frame    // has room for all that the shim may send
	unacked chan struct{} // holds an item for each data frame on its way to the agent
}

func newTunnel(l *link) *tunnel {
	t := &tunnel{link: l, streams: map[uint32]*stream{}}
	t.ctx, t.end = context.WithCancelCause(context.Background())
	return t
}

// close ends all streams, and returns once the link is at rest.
func (t *tunnel) close() {
	t.end(net.ErrClosed)
	t.started.Do(func() {})
	t.running.Wait()
}

// dial connects to the port of the job's agent with the given index.
func (t *tunnel) dial(ctx context.Context, agent, port int) (net.Conn, error) {
	t.started.Do(func() {
		t.running.Go(func() { t.end(t.link.run(t.ctx, t.route)) })
	})
	s := t.add()
	t.link.send(t.ctx, frame{kindOpen, s.number, fmt.Appendf(nil, "[%d, %d]", agent, port)})
	var err error
	select {
	case f := <-s.inbox:
		if f.kind == kindOpen {
			return t.carry(s), nil
		}
		err = errors.New(string(f.payload))
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-t.ctx.Done():
		err = context.Cause(t.ctx)
	}
	t.remove(s)
	return nil, fmt.Errorf("connecting through %v: %w", t.link.job.dashboard, err)
}

func (t *tunnel) add() *stream {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dialled++
	s := &stream{t.dialled, make(chan frame, window+2), make(chan struct{}, window)}
	t.streams[s.number] = s
	return s
}

func (t *tunnel) remove(s *stream) {
	t.mu.Lock()
	delete(t.streams, s.number)
	t.mu.Unlock()
	t.link.send(t.ctx, frame{kind: kindClose, number: s.number})
}

// route passes a frame to its stream. It never waits.
func (t *tunnel) route(f frame) error {
	t.mu.Lock()
	s := t.streams[f.number]
	t.mu.Unlock()
	if s == nil {
		return nil // It has been closed since.
	}
	if f.kind == kindCredit {
		select {
		case <-s.unacked:
			return nil
		default:
		}
	} else {
		select {
		case s.inbox <- f:
			return nil
		default:
		}
	}
	return fmt.Errorf("%v overran the window of a stream", t.link.job)
}

// carry joins an open stream to a pipe, whose other end it returns.
func (t *tunnel) carry(s *stream) net.Conn {
	near, far := net.Pipe()
	ctx, end := context.WithCancelCause(t.ctx)
	context.AfterFunc(ctx, func() { far.Close() })
	go func() { end(t.pull(ctx, s, far)) }()
	go func() {
		end(t.push(ctx, s, far))
		t.remove(s)
	}()
	return conn{near, ctx}
}

// push sends the shim what the driver writes.
func (t *tunnel) push(ctx context.Context, s *stream, pipe io.Reader) error {
	chunk := make([]byte, chunkSize)
	for {
		n, err := pipe.Read(chunk)
		if err != nil {
			return net.ErrClosed
		}
		select {
		case s.unacked <- struct{}{}:
			t.link.send(ctx, frame{kindData, s.number, bytes.Clone(chunk[:n])})
		case <-ctx.Done():
			return nil
		}
	}
}

// pull gives the driver what the shim sends. Its error is the one that the driver is to read.
func (t *tunnel) pull(ctx context.Context, s *stream, pipe io.Writer) error {
	for {
		select {
		case f := <-s.inbox:
			switch {
			case f.kind == kindData:
				// A write fails once the driver has closed. Then push ends the stream, after
				// sending what it still holds.
				if _, err := pipe.Write(f.payload); err == nil {
					t.link.send(ctx, frame{kind: kindCredit, number: s.number})
				}
			case len(f.payload) > 0:
				return errors.New(string(f.payload))
			default:
				return io.EOF
			}
		case <-ctx.Done():
			return nil
		}
	}
}

// A conn is the driver's end of a stream's pipe, which can tell why the stream ended.
type conn struct {
	net.Conn
	stream context.Context
}

func (c conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, io.EOF) {
		err = context.Cause(c.stream)
	}
	return n, err
}
