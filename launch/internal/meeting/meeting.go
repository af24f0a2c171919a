// Package meeting connects the launchers of one job.
//
// Both ends derive one key pair from the job's id, and accept no other. So a launcher of another
// job is refused, and an id that cannot be guessed also keeps what is said private.
package meeting

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"time"
)

const (
	maxMessage       = 64 << 20
	maxQueued        = 1 << 16
	handshakeTimeout = 10 * time.Second
)

// Why a connection was not made, or was lost.
var (
	ErrOtherJob   = errors.New("the launcher there belongs to another job")
	ErrNoLauncher = errors.New("what answers there is no launcher: another program, or a job that has all its nodes")
	errClosed     = errors.New("the connection closed")
	errSilent     = errors.New("it stopped answering")
)

func config(id string) *tls.Config {
	seed := sha256.Sum256([]byte("lockstep launchers 1\x00" + id))
	private := ed25519.NewKeyFromSeed(seed[:])
	template := new(x509.Certificate)
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private) // of a valid key
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		ClientAuth:             tls.RequireAnyClientCert,
		InsecureSkipVerify:     true, // the key takes the place of names and authorities
		SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !private.Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey) {
				return ErrOtherJob
			}
			return nil
		},
	}
}

// Serve calls meet, on a goroutine of its own, for each launcher of the job that connects. It
// returns when the listener is closed.
func Serve[M any](listener net.Listener, id string, lostAfter time.Duration, meet func(*Conn[M])) {
	config := config(id)
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(time.Second) // for descriptors to be freed
			continue
		}
		go func() {
			if c, err := open[M](context.Background(), tls.Server(conn, config), lostAfter); err == nil {
				meet(c)
			}
		}()
	}
}

// Dial connects to the launcher that serves at an address.
func Dial[M any](ctx context.Context, address, id string, lostAfter time.Duration) (*Conn[M], error) {
	conn, err := (&net.Dialer{Timeout: handshakeTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c, err := open[M](ctx, tls.Client(conn, config(id)), lostAfter)
	if err != nil && !errors.Is(err, ErrOtherJob) {
		err = ErrNoLauncher
	}
	return c, err
}

// A Conn carries messages as lines of JSON. Empty lines show that an end lives.
type Conn[M any] struct {
	// Messages is closed when the connection is lost, and Err then says why.
	Messages <-chan M
	Err      error

	conn    *tls.Conn
	queue   chan []byte // nil asks to hang up
	written chan struct{}
}

func open[M any](ctx context.Context, conn *tls.Conn, lostAfter time.Duration) (*Conn[M], error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	if err := conn.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	messages := make(chan M, 64)
	c := &Conn[M]{Messages: messages, conn: conn, queue: make(chan []byte, maxQueued), written: make(chan struct{})}
	go c.write(lostAfter)
	go func() {
		defer close(messages)
		defer conn.NetConn().Close()
		c.Err = c.read(messages, lostAfter)
	}()
	return c, nil
}

func (c *Conn[M]) read(messages chan<- M, lostAfter time.Duration) error {
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, maxMessage)
	for c.conn.SetReadDeadline(time.Now().Add(lostAfter)) == nil && lines.Scan() {
		if len(lines.Bytes()) == 0 {
			continue
		}
		var message M
		if err := json.Unmarshal(lines.Bytes(), &message); err != nil {
			return err
		}
		messages <- message
	}
	if errors.Is(lines.Err(), os.ErrDeadlineExceeded) {
		return errSilent
	}
	return errClosed
}

func (c *Conn[M]) write(lostAfter time.Duration) {
	defer close(c.written)
	beat := time.NewTicker(min(lostAfter/4, time.Second))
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
		_ = c.conn.SetWriteDeadline(time.Now().Add(lostAfter))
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
