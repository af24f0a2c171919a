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
)

const (
	retryPause   = 2 * time.Second
	lookInterval = 10 * time.Second // between looks for nodes to grow onto
)

// An allocation is the fleet that an engine provides.
type allocation struct {
	*launcher
	jobs    []*cluster.Job    // the first, and one for each node that was added
	live    []*cluster.Worker // those of their nodes that are not lost
	reserve []*cluster.Worker // added, and not yet in use
	dead    []cluster.Node    // that they have lost
	listed  []cluster.Node    // at the first look for more
}

func (a *allocation) workers() []*cluster.Worker { return a.live }
func (a *allocation) leaving() <-chan error      { return nil }

func (a *allocation) reservePort(ctx context.Context, wanted int) (int, error) {
	port, err := a.live[0].ReservePort(ctx, wanted)
	if err != nil && wanted != 0 && !errors.As(err, new(*cluster.LostError)) {
		err = hint.With(err, "leave out {MasterPort} to get a free port, or give each job its own")
	}
	return port, err
}

func (a *allocation) run(ctx context.Context, w *world, r *rank) error { return a.runRank(ctx, w, r) }

func (a *allocation) allocate(ctx context.Context) error {
	request, err := widest(ctx, a.engine, a.Job)
	if err != nil {
		return err
	}
	if a.Rendezvous == nil && request.Nodes < a.Nodes {
		a.console.Printf("starting on %d of at most %d nodes, since no more have room", request.Nodes, a.Nodes)
	}
	request.Patience = a.patience
	if cluster.TraitsOf(a.engine).OneMachine {
		request.LostAfter = 24 * 365 * time.Hour // a dead agent is noticed at once, and Ctrl-Z is no death
	}
	job, err := cluster.Start(ctx, a.engine, request)
	if err == nil {
		a.jobs, a.live = []*cluster.Job{job}, job.Workers
	}
	return err
}

func (a *allocation) release() (err error) {
	if shipper, ships := a.engine.(cluster.Shipper); ships {
		a.tellOfFiles(shipper)
	}
	for _, job := range a.jobs {
		err = errors.Join(err, job.Close())
	}
	*a = allocation{launcher: a.launcher}
	return err
}

// tellOfFiles says where ranks have left files in their nodes' copies of the working directory.
func (a *allocation) tellOfFiles(shipper cluster.Shipper) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var pool cluster.Pool[[]string]
	for _, node := range byNode(a.live) {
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

// gather, after a loss, gives up the allocation and waits for another. For a while the engine may
// list a dead node, or lack its successor, so any failure but a cancellation is worth another try.
func (a *allocation) gather(ctx context.Context, again bool) error {
	if !again {
		return a.allocate(ctx)
	}
	if err := a.release(); err != nil {
		a.console.Printf("warning: %v", err)
	}
	timeout := cmp.Or(a.patience.Timeout, defaultTimeout)
	a.console.Printf("waiting up to %v for enough nodes", timeout)
	waitCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	failure := errors.New("the engine did not grant them")
	for waitCtx.Err() == nil {
		err := a.allocate(waitCtx)
		if err == nil || errors.Is(err, cluster.ErrCancelled) {
			return err
		} else if !errors.Is(err, context.DeadlineExceeded) {
			failure = err
		}
		pause(waitCtx, retryPause)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return hint.With(fmt.Errorf("no nodes took the place of the lost within %v: %w", timeout, failure),
		"raise {Timeout}, or lower {MinNodes}")
}

// cancelled asks the engine. Ray kills a stopped job's agents, one by one, a few seconds before it says so.
func (a *allocation) cancelled(ctx context.Context, lost bool) error {
	const looks = 12
	for look := 1; ; look++ {
		for _, job := range a.jobs {
			inUse := slices.ContainsFunc(job.Workers, func(w *cluster.Worker) bool { return slices.Contains(a.live, w) })
			if cause := job.Cancelled(ctx); cause != nil && inUse {
				return cause
			}
		}
		if !lost || !cluster.TraitsOf(a.engine).Refills || look == looks || !pause(ctx, time.Second/2) {
			return nil
		}
	}
}

func (a *allocation) clear(ctx context.Context) (lost bool) {
	var pool cluster.Pool[cluster.Node]
	for _, node := range byNode(a.live) {
		pool.Add(ctx, node[0], func(ctx context.Context) (cluster.Node, error) { return node[0].Node, node[0].ClearNode(ctx) })
	}
	for result := range pool.All(ctx) {
		if _, gone := errors.AsType[*cluster.LostError](result.Err); gone {
			_, a.live = cluster.Colocated(a.live, result.Value.Name)
			lost, a.dead = true, append(a.dead, result.Value)
		}
	}
	return lost
}

// awaitMore reserves further nodes while the job runs, so that it never stops in vain. An engine
// that refills an allocation takes a returning node by itself, so there it only looks.
func (a *allocation) awaitMore(ctx context.Context) bool {
	refills := cluster.TraitsOf(a.engine).Refills
	for len(a.reserve) == 0 {
		nodes, _ := a.engine.Nodes(ctx) // if that fails, the next look may not
		for _, node := range nodes {
			if !a.canTake(ctx, node, refills) {
				continue
			} else if refills {
				return true
			}
			request := a.request(1)
			request.Node, request.Timeout, request.LostAfter = node.Name, time.Minute, a.patience.LostAfter
			if job, err := cluster.Start(ctx, a.engine, request); err == nil {
				a.jobs, a.reserve = append(a.jobs, job), append(a.reserve, job.Workers...)
			}
		}
		if a.listed == nil {
			a.listed = nodes
		}
		if len(a.reserve) == 0 && !pause(ctx, lookInterval) {
			return false
		}
	}
	return true
}

func (a *allocation) canTake(ctx context.Context, node cluster.Node, refills bool) bool {
	taken := slices.Concat(a.live, a.reserve)
	same := func(other cluster.Node) bool {
		return other.Boot == node.Boot && (node.Boot != "" || other.Name == node.Name)
	}
	switch {
	case len(byNode(taken)) >= a.Nodes, slices.ContainsFunc(taken, func(w *cluster.Worker) bool { return same(w.Node) }):
		return false
	case node.Boot != "" && slices.ContainsFunc(a.dead, same): // which the engine has yet to notice
		return false
	case !refills || a.listed == nil || slices.ContainsFunc(a.listed, same) || a.dead == nil:
		node.Total = node.Free
	}
	_, err := cluster.Preview(ctx, listing{nodes: []cluster.Node{node}}, a.request(1))
	return err == nil
}

func (a *allocation) grow(ctx context.Context) error {
	if a.reserve == nil {
		return a.gather(ctx, true)
	}
	a.live, a.reserve = slices.Concat(a.live, a.reserve), nil
	return nil
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
