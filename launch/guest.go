package launch

import (
	"cmp"
	"context"
	"os"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch/internal/meeting"
)

// A guest is a member as the host sees it.
type guest struct {
	*meeting.Conn[message]
	hello
	replies chan int
	gone    chan struct{}
	running sync.Map    // a *remoteRank by its number
	hasRun  atomic.Bool // it has been given a rank
}

type remoteRank struct {
	*rank
	exit chan message
}

func (r *remoteRank) outcome(exit message) error {
	if exit.Number == 0 {
		return nil
	}
	return &cluster.ExitError{Worker: r.worker, Code: exit.Number, Reason: exit.Text}
}

func newGuest(conn *meeting.Conn[message], h *hello) *guest {
	return &guest{Conn: conn, hello: *cmp.Or(h, &hello{}), replies: make(chan int, 1), gone: make(chan struct{})}
}

// listen takes the member's messages until it has gone.
func (g *guest) listen(signalled func(os.Signal)) {
	defer close(g.gone)
	for m := range g.Messages {
		found, _ := g.running.Load(m.Rank)
		switch r, running := found.(*remoteRank); {
		case m.Kind == kindReply:
			offer(g.replies, m.Number)
		case m.Kind == kindSignalled:
			signalled(m.Signal)
		case !running:
		case m.Kind == kindPipe:
			r.hear(m.Text, m.Data)
		case m.Kind == kindOutput:
			r.stdout.set(m.Tails[0])
			r.stderr.set(m.Tails[1])
		case m.Kind == kindExit:
			offer(r.exit, m)
		}
	}
}

func (g *guest) lost() error { return &cluster.LostError{Node: g.Node, Cause: g.Err} }

func (g *guest) isGone() bool {
	select {
	case <-g.gone:
		return true
	default:
		return false
	}
}

func (g *guest) ask(ctx context.Context, question message) (int, error) {
	g.Send(question)
	select {
	case number := <-g.replies:
		return number, nil
	case <-g.gone:
		return 0, g.lost()
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// run has the member run one of its ranks, and passes on what is to be done to it.
func (g *guest) run(ctx context.Context, numbering *round, r *rank) error {
	remote := &remoteRank{r, make(chan message, 1)}
	g.hasRun.Store(true)
	g.running.Store(r.global, remote)
	defer g.running.Delete(r.global)
	g.Send(message{Kind: kindStart, Rank: r.global, Round: numbering})
	for killed := ctx.Done(); ; {
		select {
		case signal := <-r.signals:
			g.Send(message{Kind: kindSignal, Rank: r.global, Signal: signal})
		case <-killed:
			killed = nil
			g.Send(message{Kind: kindKill, Rank: r.global})
		case m := <-remote.exit:
			return remote.outcome(m)
		case <-g.gone:
			if len(remote.exit) > 0 { // the member reported the rank's end before it went
				return remote.outcome(<-remote.exit)
			}
			return g.lost()
		}
	}
}
