package launch

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/meeting"
)

// joinPause lets the nodes that return together join in one restart.
const joinPause = 3 * time.Second

// A host is the fleet of the launchers that have met. A launcher of its own supervises them.
type host struct {
	*launcher
	identity *meeting.Identity
	nonce    string
	node     string
	listener net.Listener
	signal   chan os.Signal // those that its own member got
	left     chan error
	changed  chan struct{} // a guest has come or gone

	hasRun atomic.Bool // ranks have been started

	mu      sync.Mutex
	guests  []*guest // all that are connected
	active  []*guest // those in the world, in its order
	started bool
	clash   error // of two launchers with one place, before the start
}

// listen returns nil if the port is taken: by the host, if that is on this machine too.
func listen(l *launcher, identity *meeting.Identity, nonce string) *host {
	listener, err := net.Listen("tcp", l.Rendezvous.listenAddress())
	if err != nil {
		return nil
	}
	h := &host{
		identity: identity, nonce: nonce, node: l.fleet.workers()[0].Node.Name, listener: listener,
		signal: make(chan os.Signal, 8), left: make(chan error, 1), changed: make(chan struct{}, 1),
	}
	h.launcher = &launcher{Job: l.Job, lifetime: l.lifetime, patience: l.patience, signals: h.signal, requeuer: l.requeuer, fleet: h}
	go meeting.Serve(listener, identity, h.lostAfter(), h.meet)
	return h
}

// serve supervises the job, and tells the launchers how it ended.
func (h *host) serve(ctx context.Context) {
	h.console = label.NewConsole(io.Discard, h)
	err := h.supervise(ctx)
	_ = h.console.Close() // which writes to h
	outcome := newVerdict(err, h.summary)
	unused := newVerdict(hint.With(fmt.Errorf("the job at %s ended while this launcher waited as a spare, so nothing ran here", h.Rendezvous.endpoint()),
		"if this was meant to be a job of its own, start it again with another port"), nil)
	var closing sync.WaitGroup
	for _, g := range h.connected() {
		if h.mayHear(g) {
			g.Send(message{Kind: kindEnd, Verdict: outcome})
		} else {
			g.Send(message{Kind: kindEnd, Verdict: unused})
		}
		closing.Go(g.Close)
	}
	closing.Wait()
}

// Write passes the supervisor's news to the launchers.
func (h *host) Write(lines []byte) (int, error) {
	for _, g := range h.connected() {
		if h.mayHear(g) {
			g.Send(message{Kind: kindPrint, Text: strings.TrimSuffix(string(lines), "\n")})
		}
	}
	return len(lines), nil
}

// mayHear reports whether a launcher is told what becomes of the job. News and verdicts quote the
// ranks' output, so once ranks have run, only launchers that have run some of them are told.
func (h *host) mayHear(g *guest) bool {
	return g.hasRun.Load() || !h.hasRun.Load()
}

func (h *host) connected() []*guest {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.guests)
}

// meet looks after one launcher until it has gone.
func (h *host) meet(conn *meeting.Conn[message]) {
	g := newGuest(conn, (<-conn.Messages).Hello)
	if err := h.admit(g); err != nil {
		conn.Send(message{Kind: kindEnd, Verdict: newVerdict(err, nil)})
		conn.Close()
	}
	h.notify()
	g.listen(func(signal os.Signal) {
		if g.Nonce == h.nonce {
			offer(h.signal, signal)
		} else if h.drop(g) {
			offer(h.left, error(&Failure{Rank: -1, Code: codeSignal + int(numberOf(signal)), text: hint.Textf("the launcher on %s was %v", g.Node, stoppedBy(numberOf(signal)))}))
		}
	})
	h.drop(g)
	h.notify()
}

func (h *host) notify() { offer(h.changed, struct{}{}) }

// offer sends unless the channel is full.
func offer[T any](to chan T, value T) {
	select {
	case to <- value:
	default:
	}
}

func (h *host) admit(g *guest) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	placed := h.Rendezvous.NodeRank >= 0
	twin := "" // the node that has this rank already
	if i := slices.IndexFunc(h.guests, func(other *guest) bool { return other.NodeRank == g.NodeRank }); i >= 0 {
		twin = h.guests[i].Node
	} else if g.NodeRank == 0 && g.Nonce != h.nonce { // it has come before the host's own launcher
		twin = h.node
	}
	switch {
	case len(g.Roles) == 0 || g.Nodes != h.Nodes || g.MinNodes != h.MinNodes || placed != (g.NodeRank >= 0) || g.NodeRank >= h.Nodes:
		return hint.With(fmt.Errorf("the host expects %s, and this launcher %s", terms(h.MinNodes, h.Nodes, placed), terms(g.MinNodes, g.Nodes, g.NodeRank >= 0)),
			"give all launchers the same options, or each job its own {ID}")
	case placed && twin != "" && !h.started:
		h.clash = hint.With(fmt.Errorf("the launchers on %s and %s both have node rank %d", twin, g.Node, g.NodeRank),
			"give each its own {NodeRank}, from 0 to %d", h.Nodes-1)
		return h.clash
	case g.NodeRank == 0 && twin != "":
		return hint.With(fmt.Errorf("a job is already running at %s", h.Rendezvous.endpoint()), "give each job its own port")
	}
	for name, n := g.Node, 2; slices.ContainsFunc(slices.Concat(h.guests, h.active), func(other *guest) bool { return other.Node == g.Node }); n++ {
		g.Node = fmt.Sprintf("%s (%d)", name, n)
	}
	h.guests = append(h.guests, g)
	welcome := message{Kind: kindWelcome}
	if g.Nonce == h.nonce {
		welcome.Number = 1
	}
	g.Send(welcome)
	if !slices.Contains(h.chosen(), g) {
		g.Send(message{Kind: kindPrint, Text: "a job at this endpoint has all its nodes, so this one waits as a spare"})
	}
	return nil
}

// drop reports whether the guest was in the world.
func (h *host) drop(g *guest) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.guests = slices.DeleteFunc(h.guests, func(other *guest) bool { return other == g })
	return slices.Contains(h.active, g)
}

func (h *host) gather(ctx context.Context, again bool) error {
	lastCall := cmp.Or(h.Rendezvous.LastCall, 30*time.Second)
	if again {
		lastCall = joinPause
	}
	timeout := cmp.Or(h.patience.Timeout, defaultTimeout)
	deadline, slow := suspendaware.After(ctx, timeout), time.After(5*time.Second)
	var closing <-chan time.Time
	for closed := false; ; {
		h.mu.Lock()
		chosen, clash := h.chosen(), h.clash
		h.mu.Unlock()
		count := len(chosen)
		switch {
		case clash != nil:
			return clash
		case count >= h.Nodes, closed && count >= h.MinNodes:
			h.mu.Lock()
			defer h.mu.Unlock()
			h.activate(chosen)
			return nil
		case count >= h.MinNodes && closing == nil:
			closing = time.After(lastCall)
		}
		select {
		case <-h.changed:
		case <-closing:
			closed = true
		case <-slow:
			h.console.Printf("waiting up to %v: %d of %d launchers have come", timeout, count, h.Nodes)
		case <-deadline:
			return hint.With(fmt.Errorf("only %d of %d launchers came within %v", count, h.MinNodes, timeout),
				"start one on each node with the same endpoint, which must not be localhost, or raise {Timeout}")
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// chosen returns the launchers that a world would have now, in its order. These are the ones that came
// first, and one for each node rank. The host's own leads, since its node has the ranks' master. The
// caller holds the lock.
func (h *host) chosen() (chosen []*guest) {
	foreign := func(g *guest) int {
		if g.Nonce == h.nonce {
			return 0
		}
		return 1
	}
	taken := map[int]bool{}
	for _, g := range slices.SortedStableFunc(slices.Values(h.guests), func(a, b *guest) int { return foreign(a) - foreign(b) }) {
		if len(chosen) < h.Nodes && !g.isGone() && !taken[g.NodeRank] {
			chosen, taken[g.NodeRank] = append(chosen, g), g.NodeRank >= 0
		}
	}
	slices.SortStableFunc(chosen, func(a, b *guest) int {
		return cmp.Or(foreign(a)-foreign(b), a.NodeRank-b.NodeRank, len(a.Node)-len(b.Node), strings.Compare(a.Node, b.Node))
	})
	return chosen
}

// activate makes a world of some launchers. If the other nodes all have the host's secret, they share
// a home directory, so any launcher that comes later must have it too. The caller holds the lock.
func (h *host) activate(guests []*guest) {
	h.active, h.started = guests, true
	if len(h.active) > 1 && !slices.ContainsFunc(h.active[1:], func(g *guest) bool { return !g.SharesSecret }) {
		h.identity.RequireSecret()
	}
}

// grow has nothing left to do, since clear has taken in the launchers that were waiting.
func (h *host) grow(context.Context) error { return nil }

func (h *host) awaitMore(ctx context.Context) bool {
	for {
		if slices.ContainsFunc(h.connected(), func(g *guest) bool { return !slices.Contains(h.active, g) }) {
			return pause(ctx, joinPause)
		}
		select {
		case <-h.changed:
		case <-ctx.Done():
			return false
		}
	}
}

func (h *host) workers() (workers []*cluster.Worker) {
	for _, g := range h.active {
		for _, role := range g.Roles {
			workers = append(workers, &cluster.Worker{Role: role, Node: cluster.Node{Name: g.Node}})
		}
	}
	return workers
}

func (h *host) reservePort(ctx context.Context, wanted int) (int, error) {
	if wanted == h.Rendezvous.Port {
		wanted = 0
	}
	return h.active[0].ask(ctx, message{Kind: kindPort, Number: wanted})
}

func (h *host) run(ctx context.Context, w *world, r *rank) error {
	h.hasRun.Store(true)
	numbering := &round{Attempt: w.attempt, Node: r.node, MasterPort: w.masterPort}
	for _, g := range h.active {
		numbering.Roles = append(numbering.Roles, g.Roles)
	}
	return h.active[r.node].run(ctx, numbering, r)
}

func (h *host) leaving() <-chan error                 { return h.left }
func (h *host) cancelled(context.Context, bool) error { return nil }

func (h *host) clear(ctx context.Context) (lost bool) {
	var asking sync.WaitGroup
	for _, g := range h.active {
		asking.Go(func() { _, _ = g.ask(ctx, message{Kind: kindClear}) }) // a launcher that is lost is not chosen again
	}
	asking.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	select {
	case <-h.left: // which is now accounted for
	default:
	}
	next := h.chosen()
	lost = slices.ContainsFunc(h.active, func(g *guest) bool { return !slices.Contains(next, g) })
	h.activate(next)
	return lost
}

func (h *host) release() error {
	h.listener.Close()
	return nil
}

// terms words what a launcher expects of a rendezvous.
func terms(minNodes, nodes int, placed bool) string {
	switch {
	case placed:
		return fmt.Sprintf("%d nodes with given ranks", nodes)
	case minNodes < nodes:
		return fmt.Sprintf("%d to %d nodes", minNodes, nodes)
	}
	return fmt.Sprintf("%d nodes", nodes)
}
