package launch

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch/internal/rendezvous"
)

// A nodeSet is the nodes of a job: either those that an engine has allocated, or those whose launchers
// have joined a rendezvous. Only one of its methods runs at a time, except that runRank, awaitMore and
// departures are used together during an attempt.
type nodeSet interface {
	// acquire waits for enough nodes at the start of the job.
	acquire(ctx context.Context) error
	// reacquire waits for enough nodes after too many have been lost.
	reacquire(ctx context.Context) error
	// release gives all nodes back.
	release() error
	// workers returns one worker for each rank, node by node.
	workers() []*cluster.Worker

	// reservePort keeps other jobs off the wanted port of the first node, or off a free port if wanted is 0.
	reservePort(ctx context.Context, wanted int) (int, error)
	// runRank runs a rank to its end. If ctx ends first, the rank is killed.
	runRank(ctx context.Context, w *world, r *rank) error
	// departures tells of nodes that are about to leave the job.
	departures() <-chan rendezvous.Departure
	// cancellation returns the reason why the cluster has ended the job, or nil if it has not. The
	// argument says whether the attempt has lost a node.
	cancellation(ctx context.Context, lostNode bool) error
	// prepareRestart kills the processes that an attempt has left behind, and drops the nodes that are
	// lost. Spare nodes take their places. It reports whether any node was lost.
	prepareRestart(ctx context.Context) (lost bool)

	// awaitMore returns true as soon as more nodes could join the job, or false when ctx ends.
	awaitMore(ctx context.Context) bool
	// grow adds those nodes to the job. It is called after prepareRestart.
	grow(ctx context.Context) error
}

// groupByNode splits a list of workers, in which each node's workers are adjacent, into one list for each node.
func groupByNode(workers []*cluster.Worker) (nodes [][]*cluster.Worker) {
	for i, w := range workers {
		if i == 0 || w.Node.Name != workers[i-1].Node.Name {
			nodes = append(nodes, nil)
		}
		nodes[len(nodes)-1] = append(nodes[len(nodes)-1], w)
	}
	return nodes
}

func isNodeLoss(err error) bool { return errors.As(err, new(*cluster.LostError)) }
