package rendezvous

import (
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/rendezvous/transport"
)

const (
	// restartLastCall is how long the host waits for more members before a restart. Nodes that come
	// back at about the same time then join in one restart, rather than causing one restart each.
	restartLastCall = 3 * time.Second

	// signalBuffer is how many signals can wait for the supervisor, which takes each within moments.
	signalBuffer = 8
)

// A Host lets its caller supervise the ranks of all members. The caller must make one call at a time,
// except that RunRank, AwaitSpare and Write may run together during an attempt.
type Host struct {
	config   Config
	identity *transport.Identity
	listener net.Listener
	roster   roster

	signals        chan os.Signal
	membersChanged chan struct{} // holds a value if a member has come or gone since it was last read
	hasRunRanks    atomic.Bool
}

// A Departure says that an active member has received a signal, and is stopping its ranks to leave the job.
type Departure struct {
	NodeName string
	Signal   syscall.Signal
}

// An ActiveNode is the node of an active member.
type ActiveNode struct {
	// Name is unique in the job. If several members are on one machine, the later ones have a number added.
	Name string
	// Roles has the name of the role of each rank on the node.
	Roles []string
}

// listen starts to accept members. It returns nil if the endpoint's port is taken on this machine,
// which is the case when the host is another launcher on the same machine.
func listen(config Config, identity *transport.Identity, launcherID string) *Host {
	listener, err := net.Listen("tcp", config.listenAddress())
	if err != nil {
		return nil
	}
	h := &Host{
		config:         config,
		identity:       identity,
		listener:       listener,
		roster:         roster{config: config, hostLauncherID: launcherID, departures: make(chan Departure, 1)},
		signals:        make(chan os.Signal, signalBuffer),
		membersChanged: make(chan struct{}, 1),
	}
	go transport.Serve(listener, identity, config.LostAfter, h.serveMember)
	return h
}

// serveMember admits a launcher that has connected, and handles its messages until the connection ends.
func (h *Host) serveMember(lines *transport.Conn) {
	conn := newConnection(lines, sentByMember)
	greeting, _ := (<-conn.received).(hello) // Any other message leaves it empty, and the roster rejects that.
	m := newRemoteMember(conn, greeting)
	if err := h.roster.admit(m); err != nil {
		conn.send(rejected{Reason: *NewFailure(err)})
		conn.close()
	}
	trySend(h.membersChanged, struct{}{})
	m.receiveAll(func(signal syscall.Signal) { h.onMemberSignalled(m, signal) })
	h.roster.remove(m)
	trySend(h.membersChanged, struct{}{})
}

// onMemberSignalled passes a signal to the supervisor if the host's own launcher has received it. Any
// other launcher that reports a signal is leaving the job.
func (h *Host) onMemberSignalled(m *remoteMember, signal syscall.Signal) {
	if h.roster.isHost(m) {
		trySend(h.signals, os.Signal(signal))
	} else {
		h.roster.depart(m, signal)
	}
}

// Signals delivers the signals that the host's own launcher has received and that apply to the whole job.
func (h *Host) Signals() <-chan os.Signal { return h.signals }

// Departures tells of active members that are about to leave.
func (h *Host) Departures() <-chan Departure { return h.roster.departures }

// AwaitMembers waits until enough members have joined, and makes them the active ones. It returns at
// once when MaxNodes members are there. With at least MinNodes, it waits a while for more.
func (h *Host) AwaitMembers(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	lastCall := h.config.LastCall
	if h.roster.hasStarted() {
		lastCall = restartLastCall
	}
	deadline, announce := suspendaware.After(ctx, h.config.JoinTimeout), time.After(announceWaitAfter)
	var lastCallTimer <-chan time.Time
	for lastCallOver := false; ; {
		if err := h.roster.conflict(); err != nil {
			return err
		}
		count := h.roster.countCandidates()
		switch {
		case count >= h.config.MaxNodes, lastCallOver && count >= h.config.MinNodes:
			if len(h.activateCandidates()) >= h.config.MinNodes { // A member may have left just now.
				return nil
			}
		case count >= h.config.MinNodes && lastCallTimer == nil:
			lastCallTimer = time.After(lastCall)
		}
		select {
		case <-h.membersChanged:
		case <-lastCallTimer:
			lastCallOver = true
		case <-announce:
			fmt.Fprintf(h, "waiting up to %v: %d of %d launchers have come\n", h.config.JoinTimeout, count, h.config.MaxNodes)
		case <-deadline:
			return hint.With(fmt.Errorf("only %d of %d launchers came within %v", count, h.config.MinNodes, h.config.JoinTimeout),
				"start one on each node with the same endpoint, which must not be localhost, or raise {Timeout}")
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// activateCandidates chooses the active members, and returns them. If all of the other nodes have the
// host's secret, the nodes share a home directory, and so any launcher that joins later must have it too.
func (h *Host) activateCandidates() []*remoteMember {
	members := h.roster.activateCandidates()
	lacksSecret := func(m *remoteMember) bool { return !m.conn.lines.SharesSecret }
	if len(members) > 1 && !slices.ContainsFunc(members[1:], lacksSecret) {
		h.identity.RequireSecret()
	}
	return members
}

// ActiveNodes returns the nodes of the active members, in the order of their ranks.
func (h *Host) ActiveNodes() (nodes []ActiveNode) {
	for _, m := range h.roster.activeMembers() {
		nodes = append(nodes, ActiveNode{Name: m.hello.NodeName, Roles: m.hello.Roles})
	}
	return nodes
}

// AwaitSpare returns true once there is a spare, after a short wait for further ones. It returns false
// if ctx ends first.
func (h *Host) AwaitSpare(ctx context.Context) bool {
	for !h.roster.hasSpare() {
		select {
		case <-h.membersChanged:
		case <-ctx.Done():
			return false
		}
	}
	select {
	case <-time.After(restartLastCall):
		return true
	case <-ctx.Done():
		return false
	}
}

// ReservePort reserves a port on the first node. It takes a free port if wanted is 0, or if wanted is
// the endpoint's port, which the host itself holds. The error is a *cluster.LostError if that node is lost.
func (h *Host) ReservePort(ctx context.Context, wanted int) (int, error) {
	if wanted == h.config.Port {
		wanted = 0
	}
	return h.roster.activeMembers()[0].reservePort(ctx, wanted)
}

// A RankRequest asks for one rank to be run.
type RankRequest struct {
	// Attempt and MasterPort are as in a [World].
	Attempt, MasterPort int
	// Node is an index into [Host.ActiveNodes], and Rank is the rank's number in the world.
	Node, Rank int

	// Signals are sent to the rank.
	Signals <-chan syscall.Signal
	// OnPipeData is called with what the rank writes to its named pipes.
	OnPipeData func(pipe string, data []byte)
	// OnPrinted is called with the rank's last line, shortly after the rank has printed something.
	OnPrinted func(lastLine string)
}

// RunRank has a member run a rank, and returns when the rank has ended. If ctx ends, the rank is killed.
// The error is a *cluster.LostError if the member is lost first.
func (h *Host) RunRank(ctx context.Context, request RankRequest) (Exit, error) {
	h.hasRunRanks.Store(true)
	active := h.roster.activeMembers()
	world := World{Attempt: request.Attempt, MasterPort: request.MasterPort}
	for _, m := range active {
		world.Roles = append(world.Roles, m.hello.Roles)
	}
	return active[request.Node].runRank(ctx, world, request)
}

// PrepareRestart has the active members kill what their ranks have left behind. It then chooses the
// active members anew, so that spares fill the free places. It reports whether an active member was lost.
func (h *Host) PrepareRestart(ctx context.Context) (lost bool) {
	previous := h.roster.activeMembers()
	var clearing sync.WaitGroup
	for _, m := range previous {
		clearing.Go(func() { m.clearNode(ctx) })
	}
	clearing.Wait()
	next := h.activateCandidates()
	return slices.ContainsFunc(previous, func(m *remoteMember) bool { return !slices.Contains(next, m) })
}

// Write has the members print some whole lines. It never blocks or fails.
func (h *Host) Write(lines []byte) (int, error) {
	for _, m := range h.roster.connectedMembers() {
		if h.mayInform(m) {
			m.conn.send(printText{Text: strings.TrimSuffix(string(lines), "\n")})
		}
	}
	return len(lines), nil
}

// mayInform reports whether a member is told what happens to the job. The supervisor's messages quote
// the ranks' output. So once any rank has run, only members that have run ranks themselves are told.
func (h *Host) mayInform(m *remoteMember) bool {
	return m.hasRunRanks.Load() || !h.hasRunRanks.Load()
}

// StopListening frees the endpoint's port. The members stay connected.
func (h *Host) StopListening() { h.listener.Close() }

// Finish sends the job's outcome to the members, and closes their connections. A spare that was never
// used gets a failure that says so instead.
func (h *Host) Finish(outcome Outcome) {
	h.StopListening()
	neverUsed := Outcome{Failure: NewFailure(hint.With(
		fmt.Errorf("the job at %s ended while this launcher waited as a spare, so nothing ran here", h.config.endpoint()),
		"if this was meant to be a job of its own, start it again with another port"))}
	var closing sync.WaitGroup
	for _, m := range h.roster.connectedMembers() {
		if h.mayInform(m) {
			m.conn.send(jobEnded{Outcome: outcome})
		} else {
			m.conn.send(jobEnded{Outcome: neverUsed})
		}
		closing.Go(m.conn.close)
	}
	closing.Wait()
}
