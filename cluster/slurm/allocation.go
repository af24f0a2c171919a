package slurm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// An allocation is what has been started for a claim.
type allocation struct {
	engine  *Engine
	binary  string
	args    []string
	waiting func(reason string)

	job   *job // nil inside the caller's
	steps []*step
}

func (a *allocation) startOutside(ctx context.Context, want demand) (err error) {
	if a.job, err = submit(a.engine, want); err != nil {
		return err
	}
	if err := a.job.await(ctx, a.waiting); err != nil {
		return err
	}
	// The step takes the whole job, with any CPUs that Slurm added to fill a core or a node.
	return a.startStep(ctx, a.job.id, want.count, "--overlap", gresOption(want.each, a.engine.GPUType))
}

func (a *allocation) startInside(ctx context.Context, job string, want demand) error {
	if !want.nothing() {
		return a.startOn(ctx, job, want.chosen(), !want.unsuited, want.each, cpuOption(want.each))
	}
	// Slurm has no way to ask for whatever GPUs a node has, so it takes a step for each number.
	for gpus, names := range want.byGPUs() {
		if err := a.startOn(ctx, job, names, false, cluster.Resources{GPUs: gpus}, "--overlap"); err != nil {
			return err
		}
	}
	return nil
}

// startOn starts agents on the named nodes of a job or, if any will do, on as many.
func (a *allocation) startOn(ctx context.Context, job string, names []string, anyWillDo bool, each cluster.Resources, cpus string) error {
	where := listOption("--nodelist", names)
	if anyWillDo {
		where = ""
	}
	err := a.startStep(ctx, job, len(names), where, cpus, gresOption(each, a.engine.GPUType))
	if !refusedGRES(err) {
		return err
	}

	// Slurm 22.05 can refuse a step a GRES of which another node of the job has less. It does
	// grant GPUs as a total for one node. The rest the job holds on these nodes all the same.
	gpus := "--gres=none"
	if each.GPUs > 0 {
		gpus = fmt.Sprintf("--gpus=%s%.0f", typePrefix(a.engine.GPUType), each.GPUs)
	}
	for _, name := range names {
		if err := a.startStep(ctx, job, 1, "--nodelist="+name, cpus, gpus); err != nil {
			return err
		}
	}
	return nil
}

func (a *allocation) startStep(ctx context.Context, job string, count int, options ...string) error {
	s, err := newStep(job, count, slices.Concat(options, a.engine.SrunOptions), a.args)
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

func (a *allocation) cancelled(ctx context.Context) error {
	if a.job != nil {
		return cancellation(ctx, "--name="+a.job.name)
	}
	return cancellation(ctx, "--jobs="+enclosingTask())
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
