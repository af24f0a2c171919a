package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/cluster"
)

// engineFlags are the flags of every command that talks to a cluster.
type engineFlags struct {
	name                       string
	binary, partition, account string
	time                       time.Duration
	memory, gpuType            string
	sallocOptions, srunOptions []string
	directory                  string // to ship, for an engine that does
}

// registerCluster adds the flags that say which cluster is meant.
func (e *engineFlags) registerCluster(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&e.name, "engine", engines[0].name, engineNames(anyEngine))
	flags.StringVar(&e.partition, "partition", "", "slurm: the partition to use")
	flags.StringVar(&e.gpuType, "gpu-type", "", "slurm: the only `type` of GPU to count and ask for, such as a100")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error { return e.validate(cmd.Flags()) }
}

// register adds those, and the flags for starting something there.
func (e *engineFlags) register(cmd *cobra.Command) {
	e.registerCluster(cmd)
	flags := cmd.Flags()
	flags.StringVar(&e.account, "account", "", "slurm: the account to charge")
	flags.Var((*timeLimit)(&e.time), "time", "slurm: the time limit to ask for, such as 90m or 1-12:00:00")
	flags.StringVar(&e.memory, "mem", "", "slurm: the memory to ask for on each node, as a `size` such as 200G")
	flags.StringArrayVar(&e.sallocOptions, "salloc-option", nil, "slurm: an `option` for a new job, as in --salloc-option=--qos=high; repeatable")
	flags.StringArrayVar(&e.srunOptions, "srun-option", nil, "slurm: an `option` for the step, as in --srun-option=--cpu-bind=none; repeatable")
	flags.StringVar(&e.binary, "binary", "", "ray, slurm: the `file` of a lockstep built for the nodes (default this one)")
}

func (e *engineFlags) validate(flags *pflag.FlagSet) error {
	chosen, found := findEngine(e.isChosen)
	if !found {
		return fmt.Errorf("--engine must be %s, not %q", engineNames(anyEngine), e.name)
	}
	for _, other := range engines {
		for _, flag := range other.flags {
			if flags.Changed(flag) && flags.Lookup(flag).Value.String() != flags.Lookup(flag).DefValue && !slices.Contains(chosen.flags, flag) {
				return fmt.Errorf("--%s needs --engine %s", flag, engineNames(func(k engineKind) bool { return slices.Contains(k.flags, flag) }))
			}
		}
	}
	return nil
}

func (e *engineFlags) isChosen(kind engineKind) bool { return kind.name == e.name }

func (e *engineFlags) engine() cluster.Engine {
	kind, _ := findEngine(e.isChosen)
	return kind.build(*e)
}

// allNodes is engine for a command that is of little use on one machine, and warns if that is
// all it has by default.
func (e *engineFlags) allNodes(cmd *cobra.Command) cluster.Engine {
	near, found := findEngine(func(k engineKind) bool {
		return slices.ContainsFunc(k.variables, func(name string) bool { return os.Getenv(name) != "" })
	})
	if found && !cmd.Flags().Changed("engine") {
		warn(cmd, "using this machine alone; choose --engine %s for the cluster, or --engine %s", near.name, e.name)
	}
	return e.engine()
}

// announce returns a patience that says when a job has to wait, once.
func announce(cmd *cobra.Command, p cluster.Patience) cluster.Patience {
	var once sync.Once
	p.Waiting = func(reason string) {
		once.Do(func() { tell(cmd, "waiting up to %v: %s", p.Timeout, reason) })
	}
	return p
}

// nodeFlags are the flags of every command that works on a choice of nodes.
type nodeFlags struct {
	engineFlags
	selection cluster.Selection
}

func (n *nodeFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&n.selection.Nodes, "nodes", nil, "only these nodes, as comma-separated `names` or addresses")
	flags.BoolVar(&n.selection.ExcludeHead, "exclude-head", false, "leave out Ray's head node, or Slurm's first")
	flags.DurationVar(&n.selection.Timeout, "timeout", 10*time.Minute, "how long to wait for the nodes to be granted")
	n.engineFlags.register(cmd)
}

// onNodes runs body with a worker on each chosen node. A signal ends body's context, and in any
// case nothing is left running.
func (n *nodeFlags) onNodes(cmd *cobra.Command, body func(context.Context, *cluster.Job) error) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process

	selection := n.selection
	selection.Patience = announce(cmd, selection.Patience)
	slow := time.AfterFunc(5*time.Second, func() { tell(cmd, "starting on %s's nodes...", n.name) })
	job, err := cluster.StartOnNodes(ctx, n.allNodes(cmd), selection)
	slow.Stop()
	if err != nil {
		return err
	}
	return errors.Join(body(ctx, job), job.Close())
}
