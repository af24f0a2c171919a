package awake

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"
)

// ErrSilent is the error of reading from a watched connection whose other end has fallen silent.
var ErrSilent = errors.New("it stopped answering")

// Watch returns a connection that closes itself once nothing has been read from it while this process
// ran for lostAfter. The other end must send something more often than that. Zero means no limit.
func Watch(conn net.Conn, lostAfter time.Duration) net.Conn {
	if lostAfter == 0 {
		return conn
	}
	c := &watched{Conn: conn}
	c.open, c.end = context.WithCancelCause(context.Background())
	go c.watch(lostAfter)
	return c
}

type watched struct {
	net.Conn
	open  context.Context
	end   context.CancelCauseFunc
	heard atomic.Bool // since watch last looked
}

// watch counts its own looks, of which a suspension of any length delays only one.
func (c *watched) watch(lostAfter time.Duration) {
	interval := max(min(lostAfter/10, time.Second), time.Millisecond)
	for silence := time.Duration(0); silence < lostAfter; {
		select {
		case <-c.open.Done():
			return
		case <-time.After(interval):
		}
		if silence += interval; c.heard.Swap(false) {
			silence = 0
		}
	}
	c.end(ErrSilent)
	c.Conn.Close()
}

func (c *watched) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(true)
	}
	if err != nil && errors.Is(context.Cause(c.open), ErrSilent) {
		err = ErrSilent
	}
	return n, err
}

func (c *watched) Close() error {
	c.end(nil)
	return c.Conn.Close()
}
