package launch

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch/internal/rendezvous"
)

// ownNode implements [rendezvous.Node] with the allocation of this launcher's own node.
type ownNode struct {
	job        Job
	allocation *allocation
}

func (n ownNode) ReservePort(ctx context.Context, wanted int) (int, error) {
	return n.allocation.reservePort(ctx, wanted)
}

// Ranks numbers the whole world as the host does, and returns the ranks that are on this node.
func (n ownNode) Ranks(announced rendezvous.World, index int) map[int]rendezvous.Rank {
	var nodes [][]*cluster.Worker
	for _, roles := range announced.Roles {
		nodes = append(nodes, placeholderWorkers("", roles))
	}
	nodes[index] = n.allocation.workers()
	w := newWorld(n.job, announced.Attempt, nodes)
	w.masterAddr, w.masterPort = n.job.Rendezvous.Host, announced.MasterPort

	own := map[int]rendezvous.Rank{}
	for _, r := range w.ranks {
		if r.nodeRank == index {
			own[r.globalRank] = ownRank{n.allocation, w, r}
		}
	}
	return own
}

func (n ownNode) Clear(ctx context.Context) error {
	if lost := n.allocation.prepareRestart(ctx); lost {
		return errors.New("this node's agent has died")
	}
	return nil
}

// ownRank implements [rendezvous.Rank].
type ownRank struct {
	allocation *allocation
	world      *world
	rank       *rank
}

func (o ownRank) Run(ctx context.Context, onPipeData func(pipe string, data []byte)) rendezvous.Exit {
	o.rank.onPipeData = onPipeData
	err := o.allocation.runRank(ctx, o.world, o.rank)
	exit := rendezvous.Exit{Stdout: o.rank.stdout.lines(quotedLines), Stderr: o.rank.stderr.lines(quotedLines)}
	if failed, ok := errors.AsType[*cluster.ExitError](err); ok {
		exit.Code, exit.Reason, exit.NotStarted = failed.Code, failed.Reason, failed.NotStarted
	} else if err != nil {
		exit.Code, exit.Reason = 1, err.Error()
	}
	return exit
}

func (o ownRank) Signal(signal syscall.Signal)  { o.rank.signal(signal) }
func (o ownRank) LastLine() (string, time.Time) { return o.rank.lastLine() }
