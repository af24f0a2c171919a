package rendezvous

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/lockstep/lockstep/cluster"
)

// A remoteMember is the host's end of the connection to one member.
type remoteMember struct {
	conn  *connection
	hello hello

	reservedPorts chan int      // answers to reservePort
	cleared       chan struct{} // answers to clearNode
	disconnected  chan struct{} // closed once the last message has been handled
	hasRunRanks   atomic.Bool

	mu      sync.Mutex
	running map[int]*remoteRank // by rank
}

// A remoteRank is a rank that a member is running.
type remoteRank struct {
	request RankRequest
	exited  chan Exit
}

func newRemoteMember(conn *connection, greeting hello) *remoteMember {
	return &remoteMember{
		conn:          conn,
		hello:         greeting,
		reservedPorts: make(chan int, 1),
		cleared:       make(chan struct{}, 1),
		disconnected:  make(chan struct{}),
		running:       map[int]*remoteRank{},
	}
}

// receiveAll handles the member's messages until the connection ends. It ignores messages about ranks
// that the member is not running.
func (m *remoteMember) receiveAll(onSignalled func(syscall.Signal)) {
	defer close(m.disconnected)
	for received := range m.conn.received {
		switch msg := received.(type) {
		case portReserved:
			trySend(m.reservedPorts, msg.Port)
		case nodeCleared:
			trySend(m.cleared, struct{}{})
		case launcherSignalled:
			onSignalled(msg.Signal)
		case rankPipeData:
			if r := m.runningRank(msg.Rank); r != nil {
				r.request.OnPipeData(msg.Pipe, msg.Data)
			}
		case rankPrinted:
			if r := m.runningRank(msg.Rank); r != nil {
				r.request.OnPrinted(msg.LastLine)
			}
		case rankExited:
			if r := m.runningRank(msg.Rank); r != nil {
				trySend(r.exited, msg.Exit)
			}
		}
	}
}

func (m *remoteMember) runningRank(rank int) *remoteRank {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.running[rank]
}

// setRunningRank records that the member runs a rank, or with nil that it no longer does.
func (m *remoteMember) setRunningRank(rank int, r *remoteRank) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.running[rank] = r
}

func (m *remoteMember) isDisconnected() bool {
	select {
	case <-m.disconnected:
		return true
	default:
		return false
	}
}

// lostError may be called only once the member is disconnected.
func (m *remoteMember) lostError() error {
	return &cluster.LostError{Node: m.hello.NodeName, Cause: m.conn.err}
}

func (m *remoteMember) reservePort(ctx context.Context, wanted int) (int, error) {
	m.conn.send(reservePort{Wanted: wanted})
	select {
	case port := <-m.reservedPorts:
		return port, nil
	case <-m.disconnected:
		return 0, m.lostError()
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// clearNode returns when the member has cleared its node or is lost, or when ctx ends.
func (m *remoteMember) clearNode(ctx context.Context) {
	m.conn.send(clearNode{})
	select {
	case <-m.cleared:
	case <-m.disconnected:
	case <-ctx.Done():
	}
}

// runRank has the member start a rank, and forwards signals to the rank until it has ended.
func (m *remoteMember) runRank(ctx context.Context, world World, request RankRequest) (Exit, error) {
	r := &remoteRank{request: request, exited: make(chan Exit, 1)}
	m.hasRunRanks.Store(true)
	m.setRunningRank(request.Rank, r)
	defer m.setRunningRank(request.Rank, nil)
	m.conn.send(startRank{World: world, Node: request.Node, Rank: request.Rank})
	for cancelled := ctx.Done(); ; {
		select {
		case signal := <-request.Signals:
			m.conn.send(signalRank{Rank: request.Rank, Signal: signal})
		case <-cancelled:
			cancelled = nil
			m.conn.send(killRank{Rank: request.Rank})
		case exit := <-r.exited:
			return exit, nil
		case <-m.disconnected:
			if len(r.exited) > 0 { // The member reported the rank's end before it disconnected.
				return <-r.exited, nil
			}
			return Exit{}, m.lostError()
		}
	}
}
