package rendezvous

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/suspendaware"
	"github.com/lockstep/lockstep/launch/internal/signals"
)

// outputReportInterval is how often a member tells the host which ranks have printed. The host looks
// for a stall once a second, so this is half of that.
const outputReportInterval = 500 * time.Millisecond

// A Node starts processes on a member's own node. A member makes one call at a time.
type Node interface {
	// ReservePort keeps other jobs off the wanted port, or off a free port if wanted is 0, and returns the port.
	ReservePort(ctx context.Context, wanted int) (int, error)
	// Ranks returns this node's ranks for an attempt, by their numbers in the world. It does not start
	// them. The index is this node's in world.Roles.
	Ranks(world World, index int) map[int]Rank
	// Clear kills the processes that the ranks have left behind.
	Clear(ctx context.Context) error
}

// A Rank is one process on a member's own node. Its methods are called concurrently.
type Rank interface {
	// Run starts the process and waits for its end. If ctx ends, Run kills the process.
	Run(ctx context.Context, onPipeData func(pipe string, data []byte)) Exit
	// Signal sends the process a signal, and does not block.
	Signal(syscall.Signal)
	// LastLine returns the last line that the process has printed, and when it last printed.
	LastLine() (line string, printed time.Time)
}

// A Member runs the ranks of its own node when the host says so, and reports what happens to them.
// All of its state belongs to the goroutine that calls Run.
type Member struct {
	config Config
	conn   *connection
	isHost bool

	node     Node
	signals  <-chan os.Signal
	lifetime context.Context // ends when Run returns, which releases the timers
	exits    chan rankExited // from the goroutines that run the ranks

	attempt   int                  // the number of the latest attempt
	ranks     map[int]Rank         // this node's ranks in that attempt; nil before the first
	running   map[int]*runningRank // those that have started and not ended
	ended     map[int]Exit         // those that have ended
	stopping  bool                 // whether the attempt's ranks have been told to stop
	leaveErr  error                // once it is set, Run returns it as soon as no rank is running
	gotSIGINT bool

	// Each of these timers is nil unless it is running.
	graceOver       <-chan struct{} // when to kill the ranks of a member that is leaving
	deferredSIGTERM <-chan struct{} // when to report a SIGTERM that came after this node had finished
}

type runningRank struct {
	rank         Rank
	kill         context.CancelFunc
	toldToStop   bool
	reportedUpTo time.Time // the time of the last output that the host has been told of
}

// Run does what the host asks until the job ends, and returns the job's outcome.
//
// The member leaves the job early, after stopping its ranks, if it loses the host, if the node fails, or
// if a signal to stop arrives on received. The error then says why, and is a [*Failure] for a lost
// host or a signal. The closing of outputClosed counts as SIGTERM. If ctx ends, the ranks are killed.
func (m *Member) Run(ctx context.Context, node Node, received <-chan os.Signal, outputClosed <-chan struct{}) (Outcome, error) {
	lifetime, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	m.node, m.signals, m.lifetime = node, received, lifetime
	m.exits, m.running = make(chan rankExited), map[int]*runningRank{}

	reportOutput := time.NewTicker(outputReportInterval)
	defer reportOutput.Stop()
	messages, cancelled := m.conn.received, ctx.Done()
	for m.leaveErr == nil || len(m.running) > 0 {
		select {
		case msg, connected := <-messages:
			if ended, ok := msg.(jobEnded); ok && len(m.running) == 0 {
				return ended.Outcome, nil
			} else if !connected {
				messages = nil
				m.leave(hostLost(m.config, m.conn.err), syscall.SIGTERM)
			} else if err := m.handle(ctx, msg); err != nil {
				m.leave(err, syscall.SIGTERM)
			}
		case exited := <-m.exits:
			m.onRankExited(exited)
		case signal := <-received:
			m.onSignal(signals.Number(signal))
		case <-outputClosed:
			outputClosed = nil
			m.onSignal(syscall.SIGTERM)
		case <-cancelled:
			cancelled, m.leaveErr = nil, context.Cause(ctx)
		case <-reportOutput.C:
			m.reportOutput()
		case <-m.deferredSIGTERM:
			m.reportDeferredSIGTERM()
		case <-m.graceOver:
			m.graceOver = nil
			m.killRanks()
		}
	}
	return Outcome{}, m.leaveErr
}

// Close ends the connection to the host, once all messages have been written.
func (m *Member) Close() { m.conn.close() }

// handle does what one message from the host asks. An error makes the member leave the job.
func (m *Member) handle(ctx context.Context, received message) error {
	switch msg := received.(type) {
	case printText:
		m.config.Printf("%s", hint.Lines(msg.Text))
	case reservePort:
		port, err := m.node.ReservePort(ctx, msg.Wanted)
		if err != nil {
			return err
		}
		m.conn.send(portReserved{Port: port})
	case startRank:
		if m.running[msg.Rank] == nil && m.leaveErr == nil {
			return m.startRank(ctx, msg)
		}
	case signalRank:
		if r := m.running[msg.Rank]; r != nil {
			m.signalRank(r, msg.Signal)
		}
	case killRank:
		if r := m.running[msg.Rank]; r != nil {
			r.kill()
		}
	case clearNode:
		m.reportDeferredSIGTERM() // Otherwise the job would restart although it has been told to stop.
		if err := m.node.Clear(ctx); err != nil {
			return err
		}
		m.conn.send(nodeCleared{})
	}
	return nil
}

var errWrongNumbering = errors.New("the host has numbered this node's ranks wrongly")

func (m *Member) startRank(ctx context.Context, msg startRank) error {
	if m.ranks == nil || m.attempt != msg.World.Attempt {
		if !m.fitsInto(msg.World, msg.Node) {
			return errWrongNumbering
		}
		m.attempt, m.ranks = msg.World.Attempt, m.node.Ranks(msg.World, msg.Node)
		m.ended, m.stopping = map[int]Exit{}, false
	}
	rank, isOwn := m.ranks[msg.Rank]
	if _, hasEnded := m.ended[msg.Rank]; !isOwn || hasEnded {
		return errWrongNumbering
	}
	ctx, kill := context.WithCancel(ctx)
	m.running[msg.Rank] = &runningRank{rank: rank, kill: kill}
	go func() {
		defer kill()
		exit := rank.Run(ctx, func(pipe string, data []byte) {
			m.conn.send(rankPipeData{Rank: msg.Rank, Pipe: pipe, Data: data})
		})
		m.exits <- rankExited{Rank: msg.Rank, Exit: exit}
	}()
	return nil
}

// fitsInto reports whether a world is valid, and has as many ranks at an index as this node runs.
func (m *Member) fitsInto(world World, index int) bool {
	return world.MasterPort > 0 && len(world.Roles) <= m.config.MaxNodes &&
		0 <= index && index < len(world.Roles) && len(world.Roles[index]) == len(m.config.Roles)
}

// signalRank passes a signal from the host to a rank. A rank must not get one signal twice, once from
// the host and once from its own launcher, since srun signals every launcher.
func (m *Member) signalRank(r *runningRank, signal syscall.Signal) {
	switch {
	case signal == syscall.SIGURG, signal == syscall.SIGCONT: // These ask for a stack, and wake a suspended rank.
		r.rank.Signal(signal)
	case signals.IsUserDefined(signal): // Each launcher passes these to its own ranks.
	case !r.toldToStop:
		r.toldToStop, m.stopping = true, true
		r.rank.Signal(signal)
	}
}

func (m *Member) onRankExited(exited rankExited) {
	if !m.stopping {
		if signal, ok := signals.AwaitOwnCopy(exited.Exit.Code, m.signals); ok {
			m.onSignal(signal)
		}
	}
	delete(m.running, exited.Rank)
	m.ended[exited.Rank] = exited.Exit
	m.conn.send(exited)
}

// reportOutput tells the host which ranks have printed since the last report.
func (m *Member) reportOutput() {
	for number, r := range m.running {
		if line, printed := r.rank.LastLine(); line != "" && printed.After(r.reportedUpTo) {
			r.reportedUpTo = printed
			m.conn.send(rankPrinted{Rank: number, LastLine: line})
		}
	}
}

// onSignal handles a signal that this launcher has received. A signal to stop ends the whole job if
// this launcher is the host. Any other launcher stops only its own ranks, and leaves the job.
//
// Once all ranks of this node have succeeded, the ranks on other nodes no longer need this node, and
// they may be saving their work. A launcher then leaves without having them stopped. The host cannot
// leave, so it gives those ranks the grace period before it acts on SIGTERM.
func (m *Member) onSignal(signal syscall.Signal) {
	switch finished := m.hasFinished(); {
	case finished && m.isHost && signal == syscall.SIGTERM && m.deferredSIGTERM == nil:
		m.config.Printf("this node has finished, so the ranks on other nodes have %v before they get SIGTERM", m.config.Grace)
		m.deferredSIGTERM = suspendaware.After(m.lifetime, m.config.Grace)
	case m.isHost, !finished && !signals.IsUserDefined(signal):
		m.conn.send(launcherSignalled{Signal: signal})
	}
	switch {
	case signals.IsUserDefined(signal):
		for _, r := range m.running {
			r.rank.Signal(signal)
		}
	case signal == syscall.SIGINT && m.gotSIGINT:
		m.killRanks()
	case !m.isHost:
		m.config.Printf("passing on %s, and leaving the job", unix.SignalName(signal))
		m.leave(&Failure{Code: signals.ExitCode(signal), Rank: -1, Message: Text{signals.StoppedBy(signal)}}, signal)
	}
	m.gotSIGINT = m.gotSIGINT || signal == syscall.SIGINT
}

// hasFinished reports whether all ranks of this node have succeeded without being told to stop.
func (m *Member) hasFinished() bool {
	for number := range m.ranks {
		if exit, hasEnded := m.ended[number]; !hasEnded || exit.Code != 0 {
			return false
		}
	}
	return m.ranks != nil && !m.stopping
}

func (m *Member) reportDeferredSIGTERM() {
	if m.deferredSIGTERM != nil {
		m.deferredSIGTERM = nil
		m.conn.send(launcherSignalled{Signal: syscall.SIGTERM})
	}
}

// leave stops this node's ranks with a signal, and makes Run return once they have ended.
func (m *Member) leave(reason error, signal syscall.Signal) {
	if m.leaveErr == nil {
		m.leaveErr, m.stopping = reason, true
		m.graceOver = suspendaware.After(m.lifetime, m.config.Grace)
	}
	for _, r := range m.running {
		if !r.toldToStop {
			r.toldToStop = true
			r.rank.Signal(signal)
		}
	}
}

func (m *Member) killRanks() {
	for _, r := range m.running {
		r.kill()
	}
}
