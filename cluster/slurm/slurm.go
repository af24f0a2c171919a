// Package slurm is the engine for Slurm clusters. It runs Slurm's own commands, so it works
// wherever they do.
//
// A job is Slurm's allocation, and a step is one srun in it. The engine uses the job named by
// SLURM_JOB_ID, or else gets one from salloc, and runs the agents as the tasks of a step:
//
//	driver ─┬─ salloc   holds the job, under holder.sh
//	        ├─ srun     starts loader.sh on each node, which becomes the agent
//	        └─ sbcast   sends the loaders the binary
//
// If the driver dies, their input closes and they are interrupted, which withdraws all they hold.
package slurm

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// An Engine starts agents through Slurm. Its zero value uses the cluster's defaults.
type Engine struct {
	// Partition, Account and Time describe the job to ask for. They have no effect inside one.
	Partition, Account string
	Time               time.Duration // rounded up to minutes

	// Binary is the build of this program to ship to the nodes. The default is this one.
	Binary string
}

// Nodes lists the live nodes of the partition or, inside a job, what the job holds of its nodes.
func (e *Engine) Nodes(ctx context.Context) ([]cluster.Node, error) {
	nodes, err := e.nodes(ctx)
	var public []cluster.Node
	for _, n := range nodes {
		public = append(public, n.Node)
	}
	return public, err
}

func (e *Engine) nodes(ctx context.Context) ([]node, error) {
	if job := enclosingJob(); job != "" {
		return jobNodes(ctx, job)
	}
	return partitionNodes(ctx, e.Partition)
}

func enclosingJob() string { return os.Getenv("SLURM_JOB_ID") }

// Allocate implements [cluster.Engine]. Slurm gives the nodes of a request equal shares in whole
// numbers, so each bundle gets as much as the largest, rounded up.
func (e *Engine) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	if e.Time < 0 {
		return nil, hint.With(errors.New("the time limit is negative"), "give --time a duration such as 90m")
	}
	binary, err := inspect(e.Binary)
	if err != nil {
		return nil, err
	}
	nodes, err := e.nodes(ctx)
	if err != nil {
		return nil, err
	}
	want, err := fit(claim.Bundles, nodes, binary)
	if err != nil {
		return nil, err
	}

	a := &allocation{binary: binary.path, args: claim.Args, waiting: onChange(claim.Waiting)}
	if job := enclosingJob(); job != "" {
		err = a.startInside(ctx, job, want)
	} else if err = a.startOutside(ctx, e, want); err == nil {
		nodes, err = e.nodes(ctx) // a cloud node has no address until it is granted
	}
	var agents []cluster.Agent
	if err == nil {
		agents, err = a.agents(claim.Bundles, nodes)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		return nil, errors.Join(err, a.release(ctx))
	}
	return &cluster.Allocation{Agents: agents, Release: a.release}, nil
}

// An allocation is what has been started for a claim.
type allocation struct {
	binary  string
	args    []string
	waiting func(reason string)

	job   *job // nil inside the caller's
	steps []*step
}

func (a *allocation) startOutside(ctx context.Context, e *Engine, want demand) (err error) {
	if a.job, err = submit(e, want); err != nil {
		return err
	}
	if err := a.job.await(ctx, a.waiting); err != nil {
		return err
	}
	// The step takes the whole job, with any CPUs that Slurm added to fill a core or a node.
	return a.startStep(ctx, a.job.id, want.count, "--overlap", gresOption(want.each))
}

func (a *allocation) startInside(ctx context.Context, job string, want demand) error {
	if want.nothing() {
		// Slurm has no way to ask for whatever GPUs a node has, so it takes a step for each number.
		for gpus, names := range want.byGPUs() {
			all := gresOption(cluster.Resources{GPUs: gpus})
			if err := a.startStep(ctx, job, len(names), "--overlap", all, listOption("--nodelist", names)); err != nil {
				return err
			}
		}
		return nil
	}

	reserve := func(each cluster.Resources) error {
		return a.startStep(ctx, job, want.count, cpuOption(each), gresOption(each), listOption("--nodelist", want.stepNodes()))
	}
	err := reserve(want.each)
	if refusedGRES(err) && len(want.each.Custom) > 0 {
		// Slurm 22.05 refuses a step a GRES that an earlier node of the job lacks. The job holds
		// it all the same, and the step's nodes were chosen for having it.
		return reserve(cluster.Resources{CPUs: want.each.CPUs, GPUs: want.each.GPUs})
	}
	return err
}

func (a *allocation) startStep(ctx context.Context, job string, count int, options ...string) error {
	s, err := newStep(job, count, options, a.args)
	if err != nil {
		return err
	}
	a.steps = append(a.steps, s)
	return s.load(ctx, a.binary, a.waiting)
}

// agents gives each bundle the agent on the node that it names, or else the next one.
func (a *allocation) agents(bundles []cluster.Bundle, nodes []node) ([]cluster.Agent, error) {
	greetings := map[string]string{}
	for _, s := range a.steps {
		for _, t := range s.tasks {
			greetings[t.node] = t.greeting
		}
	}
	var agents []cluster.Agent
	for _, b := range bundles {
		i := slices.IndexFunc(nodes, func(n node) bool {
			return greetings[n.Name] != "" && (b.Node == "" || b.Node == n.Name)
		})
		if i < 0 {
			return nil, hint.With(errors.New("a node went out of service as its agent started"), "try again; 'sinfo -R' names it")
		}
		agents = append(agents, cluster.Agent{Node: nodes[i].Node, Greeting: greetings[nodes[i].Name]})
		delete(greetings, nodes[i].Name)
	}
	return agents, nil
}

func (a *allocation) release(ctx context.Context) (err error) {
	for _, s := range a.steps {
		s.srun.stop()
	}
	if a.job != nil {
		return a.job.release(ctx)
	}
	for _, s := range a.steps {
		err = errors.Join(err, s.awaitEnd(ctx))
	}
	return err
}

// onChange passes on only the reasons that differ from the last.
func onChange(report func(string)) func(string) {
	var last string
	return func(reason string) {
		if report != nil && reason != last {
			last = reason
			report(reason)
		}
	}
}
