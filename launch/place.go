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

// Preview says where the job's ranks would now run, in their order, and reserves nothing.
func Preview(ctx context.Context, engine cluster.Engine, job Job) ([]cluster.Seat, error) {
	if err := job.validate(); err != nil {
		return nil, err
	}
	request, err := widest(ctx, engine, job)
	if err != nil {
		return nil, err
	}
	return cluster.Preview(ctx, engine, request)
}

// widest returns the request for the job. Given a choice, that is for as many nodes as have room
// now, or else for the fewest, which it will have to wait for.
func widest(ctx context.Context, engine cluster.Engine, job Job) (cluster.Request, error) {
	if job.MinNodes == 0 || job.MinNodes == job.Nodes {
		return job.request(job.Nodes), nil
	}
	// What Ray lists as free is some seconds old, and a job that starts small stays so.
	const looks, pause = 10, time.Second
	for look := 1; ; look++ {
		nodes, err := engine.Nodes(ctx)
		if err != nil {
			return cluster.Request{}, err
		}
		free := slices.Clone(nodes)
		for i := range free {
			free[i].Total = free[i].Free
		}
		if now := mostNodes(ctx, job, free); look == looks || now == mostNodes(ctx, job, nodes) {
			return job.request(now), nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return cluster.Request{}, context.Cause(ctx)
		}
	}
}

// mostNodes returns on how many of some nodes the job fits, but at least its minimum.
func mostNodes(ctx context.Context, job Job, nodes []cluster.Node) int {
	for count := min(job.Nodes, len(nodes)); count > job.MinNodes; count-- {
		if _, err := cluster.Preview(ctx, listing{nodes: nodes}, job.request(count)); err == nil {
			return count
		}
	}
	return job.MinNodes
}

// A listing is an engine that can only list some nodes, which is all that a preview needs.
type listing struct {
	cluster.Engine
	nodes []cluster.Node
}

func (l listing) Nodes(context.Context) ([]cluster.Node, error) { return l.nodes, nil }

func (l *launcher) allocate(ctx context.Context) (err error) {
	request, err := widest(ctx, l.engine, l.Job)
	if err != nil {
		return err
	}
	if request.Nodes < l.Nodes {
		l.console.Printf("starting on %d of at most %d nodes, since no more have room", request.Nodes, l.Nodes)
	}
	request.Patience = l.patience
	if l.allocation, err = cluster.Start(ctx, l.engine, request); err == nil {
		l.workers = l.allocation.Workers
	}
	return err
}

func (l *launcher) release() error {
	allocation := l.allocation
	if l.allocation, l.workers = nil, nil; allocation == nil {
		return nil
	}
	return allocation.Close()
}

// replace gives up an allocation that has lost too many nodes, and waits for another. For a while
// the engine may list a dead node, or lack its successor, so any failure is worth another try.
func (l *launcher) replace(ctx context.Context) error {
	const pause = 2 * time.Second
	if err := l.release(); err != nil {
		l.console.Printf("warning: %v", err)
	}
	timeout := cmp.Or(l.patience.Timeout, 10*time.Minute)
	l.console.Printf("waiting up to %v for enough nodes", timeout)
	waitCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	failure := errors.New("the engine did not grant them")
	for waitCtx.Err() == nil {
		err := l.allocate(waitCtx)
		if err == nil {
			return nil
		} else if !errors.Is(err, context.DeadlineExceeded) {
			failure = err
		}
		select {
		case <-time.After(pause):
		case <-waitCtx.Done():
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return hint.With(fmt.Errorf("no nodes took the place of the lost within %v: %w", timeout, failure),
		"raise --timeout, or let the job shrink further with --nnodes MIN:MAX")
}

// clear kills what an attempt left on the nodes, and drops the workers of those that are lost.
// It returns how many nodes remain, and whether any was lost.
func (l *launcher) clear(ctx context.Context) (remain int, lost bool) {
	var pool cluster.Pool[[]*cluster.Worker]
	for _, node := range byNode(l.workers) {
		pool.Add(ctx, node[0], func(ctx context.Context) ([]*cluster.Worker, error) { return node, node[0].ClearNode(ctx) })
	}
	for result := range pool.All(ctx) {
		if _, gone := errors.AsType[*cluster.LostError](result.Err); gone {
			_, l.workers = cluster.Colocated(l.workers, result.Value[0].Node.Name)
			lost = true
		} else {
			remain++
		}
	}
	return remain, lost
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
