package rendezvous

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/lockstep/lockstep/internal/hint"
)

// A roster is the host's list of members. It decides who is admitted and who is active. It is safe
// for concurrent use.
type roster struct {
	config         Config // the host's own
	hostLauncherID string
	departures     chan Departure // holds the first departure since the active members were chosen

	mu          sync.Mutex
	connected   []*remoteMember // in the order in which they joined
	active      []*remoteMember // in the order of their ranks; some may have left since they were chosen
	started     bool            // whether active members have ever been chosen
	conflictErr error           // set if two launchers asked for the same node rank before the start
}

func (r *roster) isHost(m *remoteMember) bool { return m.hello.LauncherID == r.hostLauncherID }

// admit adds a member and welcomes it, or returns why it is rejected.
func (r *roster) admit(m *remoteMember) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.checkSize(m.hello); err != nil {
		return err
	}
	if err := r.checkNodeRank(m); err != nil {
		return err
	}
	m.hello.NodeName = r.uniqueName(m.hello.NodeName)
	r.connected = append(r.connected, m)
	// The lock is still held, so no other message can be sent to the member before its welcome.
	m.conn.send(welcome{IsHost: r.isHost(m)})
	if !slices.Contains(r.candidatesLocked(), m) {
		m.conn.send(printText{Text: "a job at this endpoint has all its nodes, so this one waits as a spare"})
	}
	return nil
}

// checkSize fails unless a launcher expects the same number of nodes as the host, numbered in the same way.
func (r *roster) checkSize(h hello) error {
	c := r.config
	hostIsNumbered, memberIsNumbered := c.NodeRank >= 0, h.NodeRank >= 0
	if len(h.Roles) > 0 && h.MinNodes == c.MinNodes && h.MaxNodes == c.MaxNodes && memberIsNumbered == hostIsNumbered && h.NodeRank < c.MaxNodes {
		return nil
	}
	return hint.With(
		fmt.Errorf("the host expects %s, and this launcher %s", describeSize(c.MinNodes, c.MaxNodes, hostIsNumbered), describeSize(h.MinNodes, h.MaxNodes, memberIsNumbered)),
		"give all launchers the same options, or each job its own {ID}")
}

func describeSize(minNodes, maxNodes int, numbered bool) string {
	switch {
	case numbered:
		return fmt.Sprintf("%d nodes with given ranks", maxNodes)
	case minNodes < maxNodes:
		return fmt.Sprintf("%d to %d nodes", minNodes, maxNodes)
	}
	return fmt.Sprintf("%d nodes", maxNodes)
}

// checkNodeRank handles a launcher that asks for a node rank which another launcher has. Before the
// start, that is a mistake which fails the job. Later, the new launcher is a spare for that node
// rank, except that nobody can replace the host. The caller holds the lock.
func (r *roster) checkNodeRank(m *remoteMember) error {
	nodeRank := m.hello.NodeRank
	var holder string
	switch i := slices.IndexFunc(r.connected, func(other *remoteMember) bool { return other.hello.NodeRank == nodeRank }); {
	case nodeRank < 0:
		return nil
	case i >= 0:
		holder = r.connected[i].hello.NodeName
	case nodeRank == 0 && !r.isHost(m): // The host's own launcher has node rank 0, but has yet to connect.
		holder = r.config.NodeName
	default:
		return nil
	}
	if !r.started {
		r.conflictErr = hint.With(fmt.Errorf("the launchers on %s and %s both have node rank %d", holder, m.hello.NodeName, nodeRank),
			"give each its own {NodeRank}, from 0 to %d", r.config.MaxNodes-1)
		return r.conflictErr
	}
	if nodeRank == 0 {
		return hint.With(fmt.Errorf("a job is already running at %s", r.config.endpoint()), "give each job its own port")
	}
	return nil
}

// uniqueName adds a number to a node's name if another member has that name. The caller holds the lock.
func (r *roster) uniqueName(nodeName string) string {
	others, name := slices.Concat(r.connected, r.active), nodeName
	for n := 2; slices.ContainsFunc(others, func(m *remoteMember) bool { return m.hello.NodeName == name }); n++ {
		name = fmt.Sprintf("%s (%d)", nodeName, n)
	}
	return name
}

// remove forgets a member whose connection has ended.
func (r *roster) remove(m *remoteMember) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeLocked(m)
}

// depart forgets a member that a signal has made leave, and reports its departure if it is active.
func (r *roster) depart(m *remoteMember, signal syscall.Signal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeLocked(m)
	if slices.Contains(r.active, m) {
		trySend(r.departures, Departure{NodeName: m.hello.NodeName, Signal: signal})
	}
}

func (r *roster) removeLocked(m *remoteMember) {
	r.connected = slices.DeleteFunc(r.connected, func(other *remoteMember) bool { return other == m })
}

// candidatesLocked returns the members that would be active if they were chosen now, in the order of
// their ranks. These are the members that joined first, with at most one for each node rank. The
// host's own member is always the first, because the ranks meet at the endpoint's machine.
func (r *roster) candidatesLocked() (candidates []*remoteMember) {
	hostFirst := func(a, b *remoteMember) int {
		switch {
		case r.isHost(a) == r.isHost(b):
			return 0
		case r.isHost(a):
			return -1
		}
		return 1
	}
	taken := map[int]bool{} // by node rank
	for _, m := range slices.SortedStableFunc(slices.Values(r.connected), hostFirst) {
		if nodeRank := m.hello.NodeRank; len(candidates) < r.config.MaxNodes && !m.isDisconnected() && !taken[nodeRank] {
			candidates, taken[nodeRank] = append(candidates, m), nodeRank >= 0
		}
	}
	// Shorter names come first, so that node9 is before node10.
	slices.SortStableFunc(candidates, func(a, b *remoteMember) int {
		return cmp.Or(hostFirst(a, b), a.hello.NodeRank-b.hello.NodeRank,
			len(a.hello.NodeName)-len(b.hello.NodeName), strings.Compare(a.hello.NodeName, b.hello.NodeName))
	})
	return candidates
}

func (r *roster) countCandidates() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.candidatesLocked())
}

// activateCandidates makes the candidates the active members, and returns them.
func (r *roster) activateCandidates() []*remoteMember {
	r.mu.Lock()
	defer r.mu.Unlock()
	// A member that has departed is no candidate, so its departure must not stop the next attempt.
	select {
	case <-r.departures:
	default:
	}
	r.active, r.started = r.candidatesLocked(), true
	return r.active
}

func (r *roster) activeMembers() []*remoteMember {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.active
}

func (r *roster) connectedMembers() []*remoteMember {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.connected)
}

func (r *roster) hasSpare() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.connected, func(m *remoteMember) bool { return !slices.Contains(r.active, m) })
}

func (r *roster) hasStarted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.started
}

// conflict returns an error if two launchers have asked for the same node rank before the start.
func (r *roster) conflict() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.conflictErr
}
