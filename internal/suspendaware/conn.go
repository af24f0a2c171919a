package suspendaware

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// ErrIdleTimeout is the error of reading from a connection that [WithIdleTimeout] has closed.
var ErrIdleTimeout = errors.New("it stopped answering")

// A connection is checked for new data this many times in one timeout, so that the timeout is
// overshot by at most a tenth. The time between two checks stays within the two bounds.
const (
	checksPerTimeout = 10
	minCheckInterval = time.Millisecond
	maxCheckInterval = time.Second
)

// WithIdleTimeout returns a connection that closes itself once this process has run for the timeout
// without reading any data from it. The other end must send something more often than that. A
// timeout of zero means no limit.
func WithIdleTimeout(conn net.Conn, timeout time.Duration) net.Conn {
	if timeout == 0 {
		return conn
	}
	c := &idleTimeoutConn{Conn: conn}
	c.lifetime, c.end = context.WithCancelCause(context.Background())
	go c.closeWhenIdle(timeout)
	return c
}

type idleTimeoutConn struct {
	net.Conn
	lifetime context.Context // ends when the connection is closed, with the reason as its cause
	end      context.CancelCauseFunc
	hasRead  atomic.Bool // whether data has been read since the last check
}

// closeWhenIdle measures the idle time by counting its own checks rather than by reading the clock.
// A suspension of any length delays only one check.
func (c *idleTimeoutConn) closeWhenIdle(timeout time.Duration) {
	interval := max(min(timeout/checksPerTimeout, maxCheckInterval), minCheckInterval)
	for idle := time.Duration(0); idle < timeout; {
		select {
		case <-c.lifetime.Done():
			return
		case <-time.After(interval):
		}
		if idle += interval; c.hasRead.Swap(false) {
			idle = 0
		}
	}
	c.end(ErrIdleTimeout)
	c.Conn.Close()
}

func (c *idleTimeoutConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.hasRead.Store(true)
	}
	if err != nil && errors.Is(context.Cause(c.lifetime), ErrIdleTimeout) {
		err = ErrIdleTimeout
	}
	return n, err
}

func (c *idleTimeoutConn) Close() error {
	c.end(nil)
	return c.Conn.Close()
}
