package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/meeting"
)

// A member runs its own node's ranks when the host says so, and tells it what becomes of them.
type member struct {
	*launcher
	conn   *meeting.Conn[message]
	isHost bool

	world    *world
	running  map[int]*started // by rank
	ended    chan *rank
	stopping bool  // the ranks have had a signal to stop
	leaving  error // why it goes once they have

	interrupted bool // by SIGINT
	graceOver   <-chan struct{}
	postponed   <-chan struct{} // when the host is to hear of a SIGTERM that came after this node had finished
}

type started struct {
	*rank
	kill     context.CancelFunc
	told     bool      // to stop
	reported time.Time // the output up to then
}

// takePart joins the other launchers, and hosts them if the endpoint turns out to be its own port.
func (l *launcher) takePart(ctx context.Context) error {
	if err := l.unlessStopped(ctx, func(ctx context.Context) error { return l.fleet.gather(ctx, false) }); err != nil {
		return err
	}
	m, nonce := &member{launcher: l, running: map[int]*started{}, ended: make(chan *rank)}, rand.Text()
	identity := meeting.NewIdentity(l.ID, l.Rendezvous.Program)
	var h *host
	if l.Rendezvous.NodeRank <= 0 {
		h = listen(l, identity, nonce)
	}
	err := l.unlessStopped(ctx, func(ctx context.Context) error { return m.join(ctx, identity, nonce) })
	if m.isHost && h != nil {
		served := make(chan struct{})
		hosting, stop := context.WithCancelCause(ctx)
		defer func() {
			stop(errors.New("the launcher that hosts the job has failed")) // unless the job is over
			<-served
		}()
		go func() {
			defer close(served)
			h.serve(hosting)
		}()
	} else if h != nil {
		h.listener.Close()
	}
	if m.conn != nil {
		defer m.conn.Close()
	}
	if err != nil {
		return err
	}
	return m.follow(ctx)
}

// refusalFixes say how launchers that refuse each other can meet.
var refusalFixes = map[meeting.Refusal]string{
	meeting.ErrOtherJob:     "give all of a job's launchers the same {ID} and release of Lockstep, and each job its own port",
	meeting.ErrOtherUser:    "give each job its own port; to run one job as several users, set " + meeting.SecretVariable + " to the same random text for all of its launchers",
	meeting.ErrOtherSecret:  "give each job its own port; if the launchers are of one job, set " + meeting.SecretVariable + " to the same random text for all of them",
	meeting.ErrOtherProgram: "give each job its own port; if the launchers are of one job, give all of them the same {ID}",
}

// join dials until the host is there.
func (m *member) join(ctx context.Context, identity *meeting.Identity, nonce string) (err error) {
	endpoint, timeout := m.Rendezvous.endpoint(), cmp.Or(m.patience.Timeout, defaultTimeout)
	const fix = "start the launcher on that node with this endpoint and not localhost, and check that no other job uses the port, and no other launcher this {NodeRank}"
	deadline := suspendaware.After(ctx, timeout)
	for start, told := time.Now(), false; ; {
		if m.conn, err = meeting.Dial[message](ctx, endpoint, identity, m.lostAfter()); err == nil {
			break
		}
		if refusal, refused := errors.AsType[meeting.Refusal](err); refused {
			return hint.With(fmt.Errorf("%s: %w", endpoint, err), refusalFixes[refusal])
		}
		if !told && (time.Since(start) > 5*time.Second || errors.Is(err, meeting.ErrNoLauncher)) {
			told = true
			m.console.Printf("waiting up to %v for the launcher at %s: %v", timeout, endpoint, err)
		}
		select {
		case <-time.After(min(time.Since(start)/2+10*time.Millisecond, retryPause)):
		case <-deadline:
			return hint.With(fmt.Errorf("found no launcher at %s within %v: %w", endpoint, timeout, err), fix)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	workers := m.fleet.workers()
	self := &hello{Nonce: nonce, Node: workers[0].Node.Name, NodeRank: m.Rendezvous.NodeRank, MinNodes: m.MinNodes, Nodes: m.Nodes}
	for _, w := range workers {
		self.Roles = append(self.Roles, w.Role)
	}
	m.conn.Send(message{Kind: kindHello, Hello: self})
	answer, ok := <-m.conn.Messages
	if !ok {
		return m.hostLost()
	} else if answer.Verdict != nil {
		_, err = answer.Verdict.outcome()
	}
	m.isHost = answer.Number == 1
	return err
}

func (m *member) hostLost() error {
	return hint.With(&Failure{Rank: -1, Code: 1, text: hint.Textf("lost the launcher at %s, which hosts the job: %v", m.Rendezvous.endpoint(), m.conn.Err)},
		"start the job again, with its endpoint on the node that is least likely to go")
}

// follow returns the host's verdict, unless this launcher has to leave before there is one.
func (m *member) follow(ctx context.Context) error {
	beat := time.NewTicker(time.Second / 2)
	defer beat.Stop()
	messages, abandoned, cancelled := m.conn.Messages, m.console.Abandoned(), ctx.Done()
	for m.leaving == nil || len(m.running) > 0 {
		select {
		case next, ok := <-messages:
			switch {
			case !ok:
				messages = nil
				m.leave(m.hostLost(), syscall.SIGTERM)
			case next.Verdict == nil:
				m.obey(ctx, next)
			case len(m.running) == 0:
				summary, err := next.Verdict.outcome()
				m.summary = summary
				return err
			}
		case r := <-m.ended:
			m.onEnd(r)
		case signal := <-m.signals:
			m.onSignal(numberOf(signal))
		case <-abandoned:
			abandoned = nil
			m.onSignal(syscall.SIGTERM)
		case <-cancelled:
			cancelled, m.leaving = nil, context.Cause(ctx)
		case <-beat.C:
			m.reportOutput()
		case <-m.postponed:
			m.reportPostponed()
		case <-m.graceOver:
			m.graceOver = nil
			m.killAll()
		}
	}
	return m.leaving
}

func (m *member) obey(ctx context.Context, order message) {
	switch r, running := m.running[order.Rank]; {
	case order.Kind == kindPrint:
		m.console.Printf("%s", hint.Lines(order.Text))
	case order.Kind == kindStart && !running && m.leaving == nil:
		if err := m.start(ctx, order.Round, order.Rank); err != nil {
			m.leave(err, syscall.SIGTERM)
		}
	case order.Kind == kindPort:
		if port, err := m.fleet.reservePort(ctx, order.Number); err != nil {
			m.leave(err, syscall.SIGTERM)
		} else {
			m.conn.Send(message{Kind: kindReply, Number: port})
		}
	case order.Kind == kindClear:
		m.reportPostponed() // the job is about to restart
		if m.fleet.clear(ctx) {
			m.leave(errors.New("this node's agent has died"), syscall.SIGTERM)
		} else {
			m.conn.Send(message{Kind: kindReply})
		}
	case !running:
	case order.Kind == kindKill:
		r.kill()
	case order.Signal == syscall.SIGURG, order.Signal == syscall.SIGCONT:
		r.signal(order.Signal)
	case order.Kind == kindSignal && !isNotice(order.Signal) && !r.told:
		r.told, m.stopping = true, true
		r.signal(order.Signal)
	}
}

func (m *member) start(ctx context.Context, numbering *round, number int) error {
	if numbering != nil && (m.world == nil || m.world.attempt != numbering.Attempt) {
		m.world, m.stopping = m.numberIn(numbering), false
	}
	i := -1
	if m.world != nil {
		i = slices.IndexFunc(m.world.ranks, func(r *rank) bool { return r.global == number && !r.ended })
	}
	if i < 0 {
		return errors.New("the host has numbered this node's ranks wrongly")
	}
	r, w := m.world.ranks[i], m.world
	r.hear = func(pipe string, data []byte) {
		m.conn.Send(message{Kind: kindPipe, Rank: number, Text: pipe, Data: data})
	}
	ctx, kill := context.WithCancel(ctx)
	m.running[number] = &started{rank: r, kill: kill}
	go func() {
		defer kill()
		r.err = m.fleet.run(ctx, w, r)
		m.ended <- r
	}()
	return nil
}

// numberIn makes a world in which only this node's ranks can run, or returns nil if it cannot be.
func (m *member) numberIn(numbering *round) *world {
	var nodes [][]*cluster.Worker
	for _, roles := range numbering.Roles {
		var workers []*cluster.Worker
		for _, role := range roles {
			workers = append(workers, &cluster.Worker{Role: role})
		}
		nodes = append(nodes, workers)
	}
	own := numbering.Node
	if own < 0 || own >= len(nodes) || len(nodes) > m.Nodes || len(nodes[own]) != len(m.fleet.workers()) || numbering.MasterPort <= 0 {
		return nil
	}
	nodes[own] = m.fleet.workers()
	w := m.number(numbering.Attempt, nodes)
	w.ranks = slices.DeleteFunc(w.ranks, func(r *rank) bool { return r.node != own })
	w.masterAddr, w.masterPort = m.Rendezvous.Host, numbering.MasterPort
	return w
}

func (m *member) onEnd(r *rank) {
	if !m.stopping {
		if signal := m.signalBehind(r); signal != 0 {
			m.onSignal(signal)
		}
	}
	r.ended = true
	delete(m.running, r.global)
	ending := message{Kind: kindExit, Rank: r.global}
	if exit, exited := errors.AsType[*cluster.ExitError](r.err); exited {
		ending.Number, ending.Text = exit.Code, exit.Reason
	} else if r.err != nil {
		ending.Number, ending.Text = 1, r.err.Error()
	}
	m.conn.Send(message{Kind: kindOutput, Rank: r.global, Tails: [2][]string{r.stdout.lines(quotedLines), r.stderr.lines(quotedLines)}})
	m.conn.Send(ending)
}

// reportOutput lets the host see that the ranks have not stalled.
func (m *member) reportOutput() {
	for _, r := range m.running {
		if last := r.lastUsed(); last.written().After(r.reported) {
			r.reported = last.written()
			m.conn.Send(message{Kind: kindOutput, Rank: r.global, Tails: [2][]string{last.lines(1)}})
		}
	}
}

// onSignal passes a signal to this node's ranks itself, since srun signals every launcher. One that
// stops the host's launcher ends the job. Any other launcher only leaves it.
//
// Once this node's ranks have all succeeded, the ranks on other nodes no longer need it, and may be
// saving their work. A launcher then leaves without stopping them. The host's cannot leave, so it
// gives them the grace period before it acts on SIGTERM.
func (m *member) onSignal(signal syscall.Signal) {
	switch finished := m.hasFinished(); {
	case finished && m.isHost && signal == syscall.SIGTERM && m.postponed == nil:
		m.console.Printf("this node has finished, so the ranks on other nodes have %v before they get SIGTERM", m.Grace)
		m.postponed = suspendaware.After(m.lifetime, m.Grace)
	case m.isHost, !finished && !isNotice(signal):
		m.conn.Send(message{Kind: kindSignalled, Signal: signal})
	}
	switch {
	case isNotice(signal):
		for _, r := range m.running {
			r.signal(signal)
		}
	case signal == syscall.SIGINT && m.interrupted:
		m.killAll()
	case !m.isHost:
		m.console.Printf("passing on %s, and leaving the job", unix.SignalName(signal))
		m.leave(stoppedBy(signal), signal)
	}
	m.interrupted = m.interrupted || signal == syscall.SIGINT
}

// hasFinished reports whether all of this node's ranks have succeeded without being told to stop.
func (m *member) hasFinished() bool {
	return m.world != nil && !m.stopping && !slices.ContainsFunc(m.world.ranks, func(r *rank) bool { return !r.ended || r.err != nil })
}

func (m *member) reportPostponed() {
	if m.postponed != nil {
		m.postponed = nil
		m.conn.Send(message{Kind: kindSignalled, Signal: syscall.SIGTERM})
	}
}

func (m *member) leave(why error, signal syscall.Signal) {
	if m.leaving == nil {
		m.leaving, m.stopping, m.graceOver = why, true, suspendaware.After(m.lifetime, m.Grace)
	}
	for _, r := range m.running {
		if !r.told {
			r.told = true
			r.signal(signal)
		}
	}
}

func (m *member) killAll() {
	for _, r := range m.running {
		r.kill()
	}
}
