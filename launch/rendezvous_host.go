package launch

import (
	"context"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch/internal/rendezvous"
)

// memberNodes is the nodeSet that the host of a rendezvous supervises: the nodes of the launchers that
// have joined. Its workers only stand for ranks on those nodes, and cannot run anything themselves.
type memberNodes struct{ host *rendezvous.Host }

func (n memberNodes) acquire(ctx context.Context) error   { return n.host.AwaitMembers(ctx) }
func (n memberNodes) reacquire(ctx context.Context) error { return n.host.AwaitMembers(ctx) }

// release frees the endpoint's port. Each launcher releases its own node.
func (n memberNodes) release() error {
	n.host.StopListening()
	return nil
}

func (n memberNodes) workers() (workers []*cluster.Worker) {
	for _, node := range n.host.ActiveNodes() {
		workers = append(workers, placeholderWorkers(node.Name, node.Roles)...)
	}
	return workers
}

// placeholderWorkers returns workers that stand for the ranks of another launcher.
func placeholderWorkers(nodeName string, roles []string) (workers []*cluster.Worker) {
	for _, role := range roles {
		workers = append(workers, &cluster.Worker{Role: role, Node: cluster.Node{Name: nodeName}})
	}
	return workers
}

func (n memberNodes) reservePort(ctx context.Context, wanted int) (int, error) {
	return n.host.ReservePort(ctx, wanted)
}

func (n memberNodes) runRank(ctx context.Context, w *world, r *rank) error {
	exit, err := n.host.RunRank(ctx, rendezvous.RankRequest{
		Attempt:    w.attempt,
		MasterPort: w.masterPort,
		Node:       r.nodeRank,
		Rank:       r.globalRank,
		Signals:    r.signals,
		OnPipeData: r.onPipeData,
		OnPrinted:  func(lastLine string) { r.stdout.replace([]string{lastLine}) },
	})
	if err != nil {
		return err
	}
	r.stdout.replace(exit.Stdout)
	r.stderr.replace(exit.Stderr)
	if exit.Code != 0 {
		return &cluster.ExitError{Worker: r.worker, Code: exit.Code, Reason: exit.Reason, NotStarted: exit.NotStarted}
	}
	return nil
}

func (n memberNodes) departures() <-chan rendezvous.Departure { return n.host.Departures() }

// cancellation returns nil, because a cluster ends such a job by signalling its launchers.
func (n memberNodes) cancellation(context.Context, bool) error { return nil }

func (n memberNodes) prepareRestart(ctx context.Context) bool { return n.host.PrepareRestart(ctx) }
func (n memberNodes) awaitMore(ctx context.Context) bool      { return n.host.AwaitSpare(ctx) }

// grow has nothing to do, because prepareRestart has already made the spares active.
func (n memberNodes) grow(context.Context) error { return nil }
