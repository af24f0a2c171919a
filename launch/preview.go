package launch

import (
	"context"
	"slices"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

// Ray's figures for free resources are some seconds old, so a node that another job has just released
// still looks busy. An elastic job that cannot have all nodes that it fits on therefore lists the nodes
// this many times before it starts on fewer.
const (
	freeNodeChecks        = 10
	freeNodeCheckInterval = time.Second
)

// Preview says where the job's ranks would run if the job started now, in the order of the ranks. It
// reserves nothing.
func Preview(ctx context.Context, engine cluster.Engine, job Job) ([]cluster.Seat, error) {
	if err := job.validate(); err != nil {
		return nil, err
	}
	request, err := largestRequest(ctx, engine, job)
	if err != nil {
		return nil, err
	}
	return cluster.Preview(ctx, engine, request)
}

// largestRequest returns the request for a job's workers. An elastic job asks for as many nodes as have
// room now. If too few have room, it asks for its minimum, and will have to wait for them.
func largestRequest(ctx context.Context, engine cluster.Engine, job Job) (cluster.Request, error) {
	if !job.elastic() || job.Rendezvous != nil {
		return job.request(job.Nodes), nil
	}
	for check := 1; ; check++ {
		nodes, err := engine.Nodes(ctx)
		if err != nil {
			return cluster.Request{}, err
		}
		free := slices.Clone(nodes)
		for i := range free {
			free[i].Total = free[i].Free
		}
		if fitsNow := mostNodes(ctx, job, free); check == freeNodeChecks || fitsNow == mostNodes(ctx, job, nodes) {
			return job.request(fitsNow), nil
		}
		if !sleep(ctx, freeNodeCheckInterval) {
			return cluster.Request{}, context.Cause(ctx)
		}
	}
}

// mostNodes returns the largest number of the given nodes on which the job fits, but at least the job's minimum.
func mostNodes(ctx context.Context, job Job, nodes []cluster.Node) int {
	for count := min(job.Nodes, len(nodes)); count > job.MinNodes; count-- {
		if _, err := cluster.Preview(ctx, fixedNodes{nodes: nodes}, job.request(count)); err == nil {
			return count
		}
	}
	return job.MinNodes
}

// fixedNodes is an engine that can only list the given nodes, which is all that a preview needs.
type fixedNodes struct {
	cluster.Engine
	nodes []cluster.Node
}

func (f fixedNodes) Nodes(context.Context) ([]cluster.Node, error) { return f.nodes, nil }
