// Package meeting connects the launchers of one job.
//
// A launcher accepts another only if both have the same job id, user and program. The id gives the
// key of their TLS connection. The user is shown by a secret where the two can have one in common,
// by the kernel where they share a machine, and otherwise only by name.
package meeting

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"time"

	"github.com/lockstep/lockstep/internal/suspendaware"
)

const (
	maxMessage       = 64 << 20
	maxQueued        = 1 << 16
	handshakeTimeout = 10 * time.Second
)

// Why a connection was not made, or was lost.
var (
	ErrNoLauncher = errors.New("what answers there is no launcher, but another program")
	errClosed     = errors.New("the connection closed")
)

// Serve calls meet, on a goroutine of its own, for each launcher of the job that connects. It
// returns when the listener is closed.
func Serve[M any](listener net.Listener, id *Identity, lostAfter time.Duration, meet func(*Conn[M])) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(time.Second) // for descriptors to be freed
			continue
		}
		go func() {
			if c, err := open[M](context.Background(), tls.Server(suspendaware.WithIdleTimeout(conn, lostAfter), id.config), id, true, lostAfter); err == nil {
				meet(c)
			}
		}()
	}
}

// Dial connects to the launcher that serves at an address. The error is a [Refusal] if either
// launcher does not accept the other.
func Dial[M any](ctx context.Context, address string, id *Identity, lostAfter time.Duration) (*Conn[M], error) {
	conn, err := (&net.Dialer{Timeout: handshakeTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c, err := open[M](ctx, tls.Client(suspendaware.WithIdleTimeout(conn, lostAfter), id.config), id, false, lostAfter)
	if err != nil && !errors.As(err, new(Refusal)) {
		err = ErrNoLauncher
	}
	return c, err
}

// A Conn carries messages as lines of JSON. Empty lines show that an end lives.
type Conn[M any] struct {
	// Messages is closed when the connection is lost, and Err then says why.
	Messages <-chan M
	Err      error

	// SharesSecret says that the other end is on another machine, and has this user's secret.
	SharesSecret bool

	conn    *tls.Conn
	queue   chan []byte // nil asks to hang up
	written chan struct{}
}

func open[M any](ctx context.Context, conn *tls.Conn, id *Identity, isHost bool, lostAfter time.Duration) (*Conn[M], error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keepOpen := context.AfterFunc(ctx, func() { conn.NetConn().Close() })
	if err := conn.Handshake(); err != nil {
		return nil, err
	}
	other, err := id.authenticate(conn, isHost)
	if err != nil {
		return nil, err
	} else if !keepOpen() {
		return nil, ctx.Err()
	}

	messages := make(chan M, 64)
	c := &Conn[M]{Messages: messages, SharesSecret: other.sameSecret && !other.local, conn: conn, queue: make(chan []byte, maxQueued), written: make(chan struct{})}
	go c.write(min(lostAfter/4, time.Second))
	go func() {
		defer close(messages)
		defer conn.NetConn().Close()
		c.Err = c.read(messages)
	}()
	return c, nil
}

func (c *Conn[M]) read(messages chan<- M) error {
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, maxMessage)
	for lines.Scan() {
		if len(lines.Bytes()) == 0 {
			continue
		}
		var message M
		if err := json.Unmarshal(lines.Bytes(), &message); err != nil {
			return err
		}
		messages <- message
	}
	if errors.Is(lines.Err(), suspendaware.ErrIdleTimeout) {
		return suspendaware.ErrIdleTimeout
	}
	return errClosed
}

func (c *Conn[M]) write(interval time.Duration) {
	defer close(c.written)
	beat := time.NewTicker(interval)
	defer beat.Stop()
	for {
		var line []byte
		select {
		case line = <-c.queue:
			if line == nil {
				_ = c.conn.CloseWrite() // the other end then closes, having read all
				return
			}
		case <-beat.C:
		}
		if _, err := io.WriteString(c.conn, string(line)+"\n"); err != nil {
			return // the reader notices too
		}
	}
}

// Send never waits. An end that has fallen far behind is cut off.
func (c *Conn[M]) Send(message M) {
	line, _ := json.Marshal(message) // of plain structs
	c.enqueue(line)
}

func (c *Conn[M]) enqueue(line []byte) {
	select {
	case c.queue <- line:
	default:
		c.conn.NetConn().Close()
	}
}

// Close returns once all that was sent has been written.
func (c *Conn[M]) Close() {
	c.enqueue(nil)
	<-c.written
}
