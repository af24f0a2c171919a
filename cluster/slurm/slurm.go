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
	"cmp"
	"context"
	"errors"
	"os"
	"strconv"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// An Engine starts agents through Slurm. Its zero value uses the cluster's defaults.
type Engine struct {
	// Partition, Account and Time describe the job to ask for. They have no effect inside one.
	Partition, Account string
	Time               time.Duration // rounded up to minutes

	// Memory is what a new job asks for on each node, as in "200G". SallocOptions are added to
	// that request, and SrunOptions to each step's.
	Memory                     string
	SallocOptions, SrunOptions []string

	// GPUType, such as "a100", is the only type of the GRES gpu that counts and is asked for.
	GPUType string

	// Binary is the build of this program to ship to the nodes. The default is this one.
	Binary string
}

// Traits describes Slurm, and the job that this process runs in.
func (*Engine) Traits() cluster.Traits {
	traits := cluster.Traits{SharedFiles: true, Confines: true}
	traits.HeldNodes, _ = strconv.Atoi(os.Getenv("SLURM_JOB_NUM_NODES"))
	if enclosingJob() != "" {
		traits.MoreRoom = "a node has only what the Slurm job holds of it, so raise its --cpus-per-task or --gpus-per-node"
	}
	const firstSpecialStep = 0xfffffff0 // such as salloc's shell, which holds no resources
	if step, err := strconv.ParseUint(os.Getenv("SLURM_STEP_ID"), 10, 32); err == nil && step < firstSpecialStep {
		traits.Warning = "this runs under srun, which holds resources that the ranks will wait for; leave out srun"
	}
	return traits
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
		return jobNodes(ctx, job, e.GPUType)
	}
	nodes, _, err := partitionNodes(ctx, e.Partition, e.GPUType)
	return nodes, err
}

// Outlook tells of the partition's nodes that have GPUs and take no jobs.
func (e *Engine) Outlook(ctx context.Context) (outlook cluster.Outlook, err error) {
	if enclosingJob() == "" {
		_, outlook.AbsentGPUs, err = partitionNodes(ctx, e.Partition, e.GPUType)
	}
	return outlook, err
}

func enclosingJob() string { return os.Getenv("SLURM_JOB_ID") }

// enclosingTask names the enclosing job to squeue and scontrol. The last task of an array has the
// array's own id, which those commands take to mean all of its tasks. Any other job's id is exact,
// and the array's variables may have been inherited from the job that submitted it.
func enclosingTask() string {
	if task := os.Getenv("SLURM_ARRAY_TASK_ID"); task != "" && os.Getenv("SLURM_ARRAY_JOB_ID") == enclosingJob() {
		return enclosingJob() + "_" + task
	}
	return enclosingJob()
}

// Allocate implements [cluster.Engine]. Slurm gives the nodes of a request equal shares in whole
// numbers, so each bundle gets as much as the largest, rounded up.
func (e *Engine) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	if e.Time < 0 {
		return nil, hint.With(errors.New("the time limit is negative"), "give {Time} a duration such as 90m")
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

	a := &allocation{engine: e, binary: binary.Path, args: claim.Args, waiting: onChange(claim.Waiting)}
	if job := enclosingJob(); job != "" {
		err = a.startInside(ctx, job, want)
	} else if err = a.startOutside(ctx, want); err == nil {
		nodes, err = e.nodes(ctx) // a cloud node has no address until it is granted
	}
	var agents []cluster.Agent
	if err == nil {
		agents, err = a.agents(claim.Bundles, nodes)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		if a.job != nil && a.job.salloc.hasEnded() {
			err = cmp.Or(a.cancelled(ctx), err)
		}
		return nil, errors.Join(err, a.release(ctx))
	}
	return &cluster.Allocation{Agents: agents, Release: a.release, Cancelled: a.cancelled}, nil
}
