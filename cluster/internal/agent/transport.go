package agent

import (
	"bytes"
	"context"
	"encoding/gob"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/lockstep/lockstep/internal/suspendaware"
)

// A Dialer opens the connection to a URL's host and port.
type Dialer func(ctx context.Context, network, address string) (net.Conn, error)

// NewClient returns a client that keeps one connection to each agent, and fails its requests
// when an agent has been silent for lostAfter, unless that is zero.
func NewClient(id *Identity, dial Dialer, lostAfter time.Duration) *http.Client {
	transport := &http.Transport{
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return suspendaware.WithIdleTimeout(conn, lostAfter), nil
		},
		MaxConnsPerHost:     1,
		TLSHandshakeTimeout: lostAfter,
		Protocols:           onlyHTTP2(id),
		HTTP2:               http2Config(lostAfter),
		DisableCompression:  true,
	}
	if id != nil {
		transport.TLSClientConfig = id.tls()
	}
	return &http.Client{Transport: transport}
}

func newServer(id *Identity, handler http.Handler, lostAfter time.Duration) *http.Server {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: lostAfter, // which bounds the handshake too
		Protocols:         onlyHTTP2(id),
		HTTP2:             http2Config(lostAfter),
		ErrorLog:          log.New(io.Discard, "", 0), // strangers' handshakes must not fill a log
	}
	if id != nil {
		server.TLSConfig = id.tls()
	}
	return server
}

// A watchedListener's connections close when their peer has been silent for lostAfter.
type watchedListener struct {
	net.Listener
	lostAfter time.Duration
}

func (l watchedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return suspendaware.WithIdleTimeout(conn, l.lostAfter), nil
}

// onlyHTTP2 is encrypted unless there is no identity, as between an agent and its child.
func onlyHTTP2(id *Identity) *http.Protocols {
	var p http.Protocols
	p.SetHTTP2(id != nil)
	p.SetUnencryptedHTTP2(id == nil)
	return &p
}

// http2Config pings a silent peer, unless lostAfter is zero. It leaves giving up to [suspendaware.WithIdleTimeout],
// since the timeout of a ping would expire while a job is suspended.
func http2Config(lostAfter time.Duration) *http.HTTP2Config {
	const never = 100 * 365 * 24 * time.Hour
	return &http.HTTP2Config{
		SendPingTimeout:               lostAfter / 3,
		PingTimeout:                   never,
		MaxConcurrentStreams:          1 << 20, // each running command is one
		MaxReadFrameSize:              256 << 10,
		MaxReceiveBufferPerStream:     2 << 20,
		MaxReceiveBufferPerConnection: 4<<20 - 1,
	}
}

// gobCodec spares the RPCs a schema, since both ends are the same program. Unlike JSON, it keeps
// arguments that are not UTF-8.
type gobCodec struct{}

var withGob = connect.WithCodec(gobCodec{})

func (gobCodec) Name() string { return "gob" }

func (gobCodec) Marshal(message any) ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(message)
	return b.Bytes(), err
}

func (gobCodec) Unmarshal(data []byte, message any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(message)
}

// SocketPair returns a connection, and its other end as a file for a child to inherit.
func SocketPair() (net.Conn, *os.File, error) {
	syscall.ForkLock.RLock() // or a child that starts now would inherit both ends
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
		syscall.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket")
	defer ours.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		theirs.Close()
		return nil, nil, err
	}
	return conn, theirs, nil
}

// Once returns a dialer whose first call gives conn, and whose later calls fail.
func Once(conn net.Conn) Dialer {
	conns := make(chan net.Conn, 1)
	conns <- conn
	close(conns)
	return func(context.Context, string, string) (net.Conn, error) {
		if conn, ok := <-conns; ok {
			return conn, nil
		}
		return nil, net.ErrClosed
	}
}

// oneConn is a listener for a connection that exists already. It ends when that is closed.
type oneConn struct {
	net.Conn
	accepted bool
	closed   chan struct{}
	close    sync.Once
}

func listenOn(file *os.File) (net.Listener, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	return &oneConn{Conn: conn, closed: make(chan struct{})}, err
}

func (l *oneConn) Accept() (net.Conn, error) {
	if l.accepted {
		<-l.closed
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l, nil
}

func (l *oneConn) Addr() net.Addr { return l.LocalAddr() }

func (l *oneConn) Close() error {
	l.close.Do(func() { close(l.closed) })
	return l.Conn.Close()
}
