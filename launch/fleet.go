package launch

import (
	"context"

	"github.com/lockstep/lockstep/cluster"
)

// A fleet is a job's nodes: those that an engine allocates, or those whose launchers have met.
// Only one of its methods runs at a time, but for awaitMore and run, which go on during an attempt.
type fleet interface {
	// gather waits for enough nodes, at the start and after too many were lost.
	gather(ctx context.Context, again bool) error
	// workers come node by node.
	workers() []*cluster.Worker

	// reservePort keeps other jobs off a port of the first node: the wanted one, or a free one for 0.
	reservePort(ctx context.Context, wanted int) (int, error)
	// run runs a rank to its end, or kills it at ctx's.
	run(ctx context.Context, w *world, r *rank) error
	// leaving tells of a node that is about to go.
	leaving() <-chan error
	// cancelled returns why the cluster has ended the job, if it has.
	cancelled(ctx context.Context, lost bool) error
	// clear kills what an attempt left, and drops the nodes that are lost. It reports whether any was.
	// Spare nodes that are waiting take their places.
	clear(ctx context.Context) (lost bool)

	// awaitMore reports true as soon as more nodes can join, which grow then has them do.
	awaitMore(ctx context.Context) bool
	grow(ctx context.Context) error

	release() error
}

// byNode splits workers, which come node by node, into each node's.
func byNode(workers []*cluster.Worker) (nodes [][]*cluster.Worker) {
	for i, w := range workers {
		if i == 0 || w.Node.Name != workers[i-1].Node.Name {
			nodes = append(nodes, nil)
		}
		nodes[len(nodes)-1] = append(nodes[len(nodes)-1], w)
	}
	return nodes
}
