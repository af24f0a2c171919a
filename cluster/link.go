package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"github.com/lockstep/lockstep/cluster/internal/agent"
	"github.com/lockstep/lockstep/internal/suspendaware"
)

// ErrClosed is the error of a call on a job that has been closed.
var ErrClosed = errors.New("the job is closed")

// A LostError says that a node's agent can no longer be reached: it was killed, the node died,
// or the network between failed. All that ran there is dead, or will be once the agent has
// missed its driver for [Patience.LostAfter].
type LostError struct {
	Node  string
	Cause error
}

func (e *LostError) Error() string {
	return fmt.Sprintf("lost node %s or its agent: %v", e.Node, e.Cause)
}

// A link is the driver's one connection to an agent. Once it has failed it stays so, because
// the agent ends with it.
type link struct {
	agent.Endpoint
	node     Node
	greeting agent.Greeting
	engine   Agent

	alive context.Context // its cause is ErrClosed or a *LostError
	end   context.CancelCauseFunc

	dialed, closing atomic.Bool
}

func newLink(a Agent, greeting agent.Greeting, endpoint agent.Endpoint) *link {
	l := &link{Endpoint: endpoint, node: a.Node, greeting: greeting, engine: a}
	l.alive, l.end = context.WithCancelCause(context.Background())
	return l
}

var errHungUp = errors.New("the connection closed")

func (l *link) dial(ctx context.Context, address string) (conn net.Conn, err error) {
	switch {
	case l.dialed.Swap(true):
		return nil, errHungUp
	case l.engine.Dial != nil:
		conn, err = l.engine.Dial(ctx, l.greeting.Port)
	default:
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	if err == nil {
		context.AfterFunc(l.alive, func() { conn.Close() })
	}
	return conn, err
}

// attach opens the stream that keeps the agent alive.
func (l *link) attach(ctx context.Context, peers agent.Peers) error {
	attached := make(chan struct{})
	go func() {
		l.lose(agent.Attach.Do(l.alive, l.Endpoint, peers, func(agent.Done) error {
			close(attached)
			return nil
		}))
	}()
	select {
	case <-attached:
		return nil
	case <-l.alive.Done():
		return context.Cause(l.alive)
	case <-ctx.Done():
		l.end(ErrClosed)
		return context.Cause(ctx)
	}
}

func (l *link) lose(err error) {
	switch err = agent.Cause(err); {
	case err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET):
		err = errHungUp
	case errors.Is(err, suspendaware.ErrIdleTimeout):
		err = suspendaware.ErrIdleTimeout
	}
	l.end(&LostError{l.node.Name, err})
}

// do runs an RPC, and words its failure. Any error of f's but the agent's own means the link's end.
func (l *link) do(ctx context.Context, f func(context.Context) error) error {
	// Without ctx's deadline, which the agent would be told of, and might notice first.
	callCtx, cancel := context.WithCancel(l.alive)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	err := f(callCtx)
	switch {
	case l.closing.Load():
		return ErrClosed
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case agent.Refused(err):
		return fmt.Errorf("%s: %w", l.node.Name, agent.Cause(err))
	}
	l.lose(err)
	return context.Cause(l.alive)
}

// close has the agent kill its processes, and then lets it go.
func (l *link) close(ctx context.Context) {
	l.closing.Store(true)
	// If this fails, the agent is gone, and its keeper has done the killing.
	_ = l.do(ctx, func(ctx context.Context) error {
		_, err := agent.Stop.Do(ctx, l.Endpoint, true)
		return err
	})
	l.end(ErrClosed)
}
