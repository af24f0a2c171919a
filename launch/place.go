package launch

import (
	"context"
	"slices"
	"time"

	"github.com/lockstep/lockstep/cluster"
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
	if !job.elastic() || job.Rendezvous != nil {
		return job.request(job.Nodes), nil
	}
	// What Ray lists as free is some seconds old, and a job that starts small stays so.
	const looks = 10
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
		if !pause(ctx, time.Second) {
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
