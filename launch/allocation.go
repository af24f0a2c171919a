package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
	"github.com/lockstep/lockstep/launch/internal/rendezvous"
)

const (
	// reallocateDelay is the time between two requests for nodes to replace lost ones.
	reallocateDelay = 2 * time.Second
	// growthCheckInterval is how often a job that could use more nodes asks the engine for its nodes.
	growthCheckInterval = 10 * time.Second
	// growthTimeout bounds the wait for one more node. That node was free a moment ago, so a longer wait
	// means that another job has taken it.
	growthTimeout = time.Minute
	// listFilesTimeout keeps a node that does not answer from holding up the end of the job.
	listFilesTimeout = 30 * time.Second
	// neverLost stands for no limit on how long a node may be out of reach.
	neverLost = 365 * 24 * time.Hour

	// Ray kills the agents of a stopped job a few seconds before it reports the job as stopped. After
	// the loss of a node, the launcher therefore asks this many times whether the job was cancelled.
	cancellationChecks        = 12
	cancellationCheckInterval = 500 * time.Millisecond
)

// An allocation is the nodeSet that an engine provides.
type allocation struct {
	job      Job
	engine   cluster.Engine
	patience cluster.Patience
	console  *label.Console
	runner   rankRunner

	clusterJobs  []*cluster.Job    // the first one, and one more for each node that was added later
	active       []*cluster.Worker // the workers that run ranks
	reserved     []*cluster.Worker // the workers of added nodes, until the next attempt uses them
	lostNodes    []cluster.Node
	initialNodes []cluster.Node // the engine's nodes when the job first looked for more
}

func (a *allocation) workers() []*cluster.Worker { return a.active }

// departures never delivers, because an engine gives no warning before it takes a node away.
func (a *allocation) departures() <-chan rendezvous.Departure { return nil }

func (a *allocation) reservePort(ctx context.Context, wanted int) (int, error) {
	port, err := a.active[0].ReservePort(ctx, wanted)
	if err != nil && wanted != 0 && !isNodeLoss(err) {
		err = hint.With(err, "leave out {MasterPort} to get a free port, or give each job its own")
	}
	return port, err
}

func (a *allocation) runRank(ctx context.Context, w *world, r *rank) error {
	return a.runner.run(ctx, w, r)
}

func (a *allocation) acquire(ctx context.Context) error {
	request, err := largestRequest(ctx, a.engine, a.job)
	if err != nil {
		return err
	}
	if a.job.Rendezvous == nil && request.Nodes < a.job.Nodes {
		a.console.Printf("starting on %d of at most %d nodes, since no more have room", request.Nodes, a.job.Nodes)
	}
	request.Patience = a.patience
	if cluster.TraitsOf(a.engine).OneMachine {
		// On one machine, a dead agent is noticed at once. An agent that is silent has only been suspended.
		request.LostAfter = neverLost
	}
	started, err := cluster.Start(ctx, a.engine, request)
	if err == nil {
		a.clusterJobs, a.active = []*cluster.Job{started}, started.Workers
	}
	return err
}

// reacquire releases the nodes that are left, and waits for a new allocation. For a while after a loss,
// the engine may still list the dead node or may lack its replacement. So every error other than a
// cancellation leads to another try.
func (a *allocation) reacquire(ctx context.Context) error {
	if err := a.release(); err != nil {
		a.console.Printf("warning: %v", err)
	}
	timeout := cmp.Or(a.patience.Timeout, defaultTimeout)
	a.console.Printf("waiting up to %v for enough nodes", timeout)
	waitCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	lastErr := errors.New("the engine did not grant them")
	for waitCtx.Err() == nil {
		err := a.acquire(waitCtx)
		if err == nil || errors.Is(err, cluster.ErrCancelled) {
			return err
		} else if !errors.Is(err, context.DeadlineExceeded) {
			lastErr = err
		}
		sleep(waitCtx, reallocateDelay)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return hint.With(fmt.Errorf("no nodes took the place of the lost within %v: %w", timeout, lastErr),
		"raise {Timeout}, or lower {MinNodes}")
}

func (a *allocation) release() (err error) {
	if shipper, ships := a.engine.(cluster.Shipper); ships {
		a.reportWrittenFiles(shipper)
	}
	for _, started := range a.clusterJobs {
		err = errors.Join(err, started.Close())
	}
	a.clusterJobs, a.active, a.reserved, a.lostNodes, a.initialNodes = nil, nil, nil, nil, nil
	return err
}

// reportWrittenFiles names the nodes on which ranks have left files in the node's copy of the working directory.
func (a *allocation) reportWrittenFiles(shipper cluster.Shipper) {
	ctx, cancel := context.WithTimeout(context.Background(), listFilesTimeout)
	defer cancel()
	var pool cluster.Pool[[]string]
	for _, node := range groupByNode(a.active) {
		pool.Add(ctx, node[0], func(ctx context.Context) ([]string, error) { return shipper.Written(ctx, node[0]) })
	}
	for result := range pool.All(ctx) {
		if paths := result.Value; len(paths) == 1 {
			a.console.Printf("%s keeps a file that the ranks wrote: %s", result.Worker.Node.Name, paths[0])
		} else if len(paths) > 1 {
			a.console.Printf("%s keeps %d files that the ranks wrote, such as %s", result.Worker.Node.Name, len(paths), paths[0])
		}
	}
}

func (a *allocation) cancellation(ctx context.Context, lostNode bool) error {
	mayBeReportedLate := lostNode && cluster.TraitsOf(a.engine).Refills
	for check := 1; ; check++ {
		for _, started := range a.clusterJobs {
			inUse := slices.ContainsFunc(started.Workers, func(w *cluster.Worker) bool { return slices.Contains(a.active, w) })
			if cause := started.Cancelled(ctx); cause != nil && inUse {
				return cause
			}
		}
		if !mayBeReportedLate || check == cancellationChecks || !sleep(ctx, cancellationCheckInterval) {
			return nil
		}
	}
}

func (a *allocation) prepareRestart(ctx context.Context) (lost bool) {
	var pool cluster.Pool[cluster.Node]
	for _, node := range groupByNode(a.active) {
		pool.Add(ctx, node[0], func(ctx context.Context) (cluster.Node, error) { return node[0].Node, node[0].ClearNode(ctx) })
	}
	for result := range pool.All(ctx) {
		if isNodeLoss(result.Err) {
			_, a.active = cluster.Colocated(a.active, result.Value.Name)
			lost, a.lostNodes = true, append(a.lostNodes, result.Value)
		}
	}
	return lost
}

// awaitMore reserves further nodes while the ranks still run, so that the job never stops for a node that
// it then fails to get. An engine that refills allocations gives a new node to this job by itself. On such
// an engine, awaitMore only looks for the node and reserves nothing.
func (a *allocation) awaitMore(ctx context.Context) bool {
	refills := cluster.TraitsOf(a.engine).Refills
	for len(a.reserved) == 0 {
		nodes, _ := a.engine.Nodes(ctx) // If the listing fails, the next one may succeed.
		for _, node := range nodes {
			if !a.canGrowOnto(ctx, node, refills) {
				continue
			} else if refills {
				return true
			}
			request := a.job.request(1)
			request.Node, request.Timeout, request.LostAfter = node.Name, growthTimeout, a.patience.LostAfter
			if started, err := cluster.Start(ctx, a.engine, request); err == nil {
				a.clusterJobs, a.reserved = append(a.clusterJobs, started), append(a.reserved, started.Workers...)
			}
		}
		if a.initialNodes == nil {
			a.initialNodes = nodes
		}
		if len(a.reserved) == 0 && !sleep(ctx, growthCheckInterval) {
			return false
		}
	}
	return true
}

// canGrowOnto reports whether the job could use a node, and whether the node has room for the job's ranks.
func (a *allocation) canGrowOnto(ctx context.Context, node cluster.Node, refills bool) bool {
	held := slices.Concat(a.active, a.reserved)
	same := func(other cluster.Node) bool {
		return other.Boot == node.Boot && (node.Boot != "" || other.Name == node.Name)
	}
	if len(groupByNode(held)) >= a.job.Nodes || slices.ContainsFunc(held, func(w *cluster.Worker) bool { return same(w.Node) }) {
		return false
	}
	if node.Boot != "" && slices.ContainsFunc(a.lostNodes, same) {
		return false // The engine has yet to notice that this node is lost.
	}
	// A node that appears after a loss may look busy only because the engine has already given it to this
	// job in place of the lost node. Of any other node, only the free resources count.
	mayBeReplacement := refills && a.lostNodes != nil && a.initialNodes != nil && !slices.ContainsFunc(a.initialNodes, same)
	if !mayBeReplacement {
		node.Total = node.Free
	}
	_, err := cluster.Preview(ctx, fixedNodes{nodes: []cluster.Node{node}}, a.job.request(1))
	return err == nil
}

func (a *allocation) grow(ctx context.Context) error {
	if a.reserved == nil {
		return a.reacquire(ctx)
	}
	a.active, a.reserved = slices.Concat(a.active, a.reserved), nil
	return nil
}

// sleep waits for d and returns true. It returns false as soon as ctx ends.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
