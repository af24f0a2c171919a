package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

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
		"raise {Timeout}, or lower {MinNodes}")
}

// clear kills what an attempt left on the nodes, and drops the workers of those that are lost.
// It reports whether any was.
func (l *launcher) clear(ctx context.Context) (lost bool) {
	var pool cluster.Pool[[]*cluster.Worker]
	for _, node := range byNode(l.workers) {
		pool.Add(ctx, node[0], func(ctx context.Context) ([]*cluster.Worker, error) { return node, node[0].ClearNode(ctx) })
	}
	for result := range pool.All(ctx) {
		if _, gone := errors.AsType[*cluster.LostError](result.Err); gone {
			_, l.workers = cluster.Colocated(l.workers, result.Value[0].Node.Name)
			lost = true
		}
	}
	return lost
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
