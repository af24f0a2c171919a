package transport

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"

	"github.com/lockstep/lockstep/internal/suspendaware"
)

const (
	// maxLineBytes bounds the memory that a peer can make this launcher use for one line.
	maxLineBytes = 64 << 20
	// maxQueuedLines is how far a peer may fall behind before its connection is closed.
	maxQueuedLines = 1 << 16
	// handshakeTimeout ends a connection to a program that accepts it and then says nothing.
	handshakeTimeout = 10 * time.Second
	// acceptRetryDelay gives the process time to free file descriptors after Accept has failed.
	acceptRetryDelay = time.Second

	// Each end sends several keepalives within one idle timeout, so that one late keepalive does not
	// end the connection. The peer's timeout may be shorter than ours, so the interval has a limit.
	keepalivesPerTimeout = 4
	maxKeepaliveInterval = time.Second
)

var (
	// ErrNoLauncher means that some other kind of program listens at the address.
	ErrNoLauncher = errors.New("what answers there is no launcher, but another program")

	errClosed = errors.New("the connection closed")
)

// Serve calls handle, on a goroutine of its own, for each launcher that connects and is accepted.
// It returns when the listener is closed.
func Serve(listener net.Listener, id *Identity, idleTimeout time.Duration, handle func(*Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(acceptRetryDelay)
			continue
		}
		go func() {
			server := tls.Server(suspendaware.WithIdleTimeout(conn, idleTimeout), id.config)
			if c, err := handshake(context.Background(), server, id, true, idleTimeout); err == nil {
				handle(c)
			}
		}()
	}
}

// Dial connects to the launcher that serves at an address. The error is a [Refusal] if either
// launcher does not accept the other.
func Dial(ctx context.Context, address string, id *Identity, idleTimeout time.Duration) (*Conn, error) {
	conn, err := (&net.Dialer{Timeout: handshakeTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	client := tls.Client(suspendaware.WithIdleTimeout(conn, idleTimeout), id.config)
	c, err := handshake(ctx, client, id, false, idleTimeout)
	if err != nil && !errors.As(err, new(Refusal)) {
		err = ErrNoLauncher
	}
	return c, err
}

// A Conn carries lines between two launchers. Both ends also send empty lines as keepalives, and
// the connection is lost when nothing has arrived for the idle timeout.
type Conn struct {
	// SharesSecret is true if the peer is on another machine and has this user's secret.
	SharesSecret bool

	conn       *tls.Conn
	incoming   *bufio.Scanner
	outgoing   chan []byte   // a nil line tells the writer to close the connection
	writerDone chan struct{} // closed when the writer has returned
}

// handshake authenticates the peer, and closes the connection if that fails.
func handshake(ctx context.Context, conn *tls.Conn, id *Identity, isServer bool, idleTimeout time.Duration) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keepOpen := context.AfterFunc(ctx, func() { conn.NetConn().Close() })
	if err := conn.Handshake(); err != nil {
		return nil, err
	}
	other, err := id.authenticate(conn, isServer)
	if err != nil {
		return nil, err
	} else if !keepOpen() {
		return nil, ctx.Err()
	}

	c := &Conn{
		SharesSecret: other.sameSecret && !other.local,
		conn:         conn,
		incoming:     bufio.NewScanner(conn),
		outgoing:     make(chan []byte, maxQueuedLines),
		writerDone:   make(chan struct{}),
	}
	c.incoming.Buffer(nil, maxLineBytes)
	go c.writeLines(min(idleTimeout/keepalivesPerTimeout, maxKeepaliveInterval))
	return c, nil
}

// Receive returns the next line, which is valid until the next call. One goroutine must keep calling
// Receive, because the idle timeout sees only data that has been read. After an error, the
// connection is closed.
func (c *Conn) Receive() ([]byte, error) {
	for c.incoming.Scan() {
		if line := c.incoming.Bytes(); len(line) > 0 {
			return line, nil
		}
	}
	c.Abort()
	if errors.Is(c.incoming.Err(), suspendaware.ErrIdleTimeout) {
		return nil, suspendaware.ErrIdleTimeout
	}
	return nil, errClosed
}

// Send queues a line, which must be neither empty nor contain a newline. It never blocks: if the
// peer has fallen too far behind, Send closes the connection.
func (c *Conn) Send(line []byte) {
	select {
	case c.outgoing <- line:
	default:
		c.Abort()
	}
}

// Close returns once all queued lines have been written. The peer reads them, and then closes its end.
func (c *Conn) Close() {
	c.Send(nil)
	<-c.writerDone
}

// Abort closes the connection at once, and drops the queued lines.
func (c *Conn) Abort() { c.conn.NetConn().Close() }

func (c *Conn) writeLines(keepaliveInterval time.Duration) {
	defer close(c.writerDone)
	keepalive := time.NewTicker(keepaliveInterval)
	defer keepalive.Stop()
	for {
		var line []byte
		select {
		case line = <-c.outgoing:
			if line == nil {
				_ = c.conn.CloseWrite() // If this fails, the connection is closed already.
				return
			}
		case <-keepalive.C:
		}
		if _, err := io.WriteString(c.conn, string(line)+"\n"); err != nil {
			return // Receive reports the loss.
		}
	}
}
