package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/local"
	"github.com/lockstep/lockstep/cluster/ray"
	"github.com/lockstep/lockstep/cluster/slurm"
)

// engineFlags are the flags of every command that talks to a cluster.
type engineFlags struct {
	name                       string
	binary, partition, account string
	time                       time.Duration
}

// registerCluster adds the flags that say which cluster is meant.
func (e *engineFlags) registerCluster(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&e.name, "engine", "local", "local, ray (at RAY_ADDRESS) or slurm")
	flags.StringVar(&e.partition, "partition", "", "slurm: the partition to use")
	cmd.PreRunE = func(*cobra.Command, []string) error { return e.validate() }
}

// register adds those, and the flags for starting something there.
func (e *engineFlags) register(cmd *cobra.Command) {
	e.registerCluster(cmd)
	flags := cmd.Flags()
	flags.StringVar(&e.account, "account", "", "slurm: the account to charge")
	flags.Var((*timeLimit)(&e.time), "time", "slurm: the time limit to ask for, such as 90m or 1-12:00:00")
	flags.StringVar(&e.binary, "binary", "", "ray, slurm: the `file` of a lockstep built for the nodes (default this one)")
}

func (e *engineFlags) validate() error {
	switch {
	case e.name != "local" && e.name != "ray" && e.name != "slurm":
		return fmt.Errorf("--engine must be local, ray or slurm, not %q", e.name)
	case e.name != "slurm" && (e.partition != "" || e.account != "" || e.time != 0):
		return errors.New("--partition, --account and --time need --engine slurm")
	case e.name == "local" && e.binary != "":
		return errors.New("--binary needs --engine ray or slurm")
	}
	return nil
}

func (e *engineFlags) engine() cluster.Engine {
	switch e.name {
	case "ray":
		return &ray.Engine{Binary: e.binary}
	case "slurm":
		return &slurm.Engine{Partition: e.partition, Account: e.account, Time: e.time, Binary: e.binary}
	}
	return &local.Engine{}
}

// allNodes is engine for a command that is of little use on one machine, and warns if that is
// all it has by default.
func (e *engineFlags) allNodes(cmd *cobra.Command) cluster.Engine {
	if near := nearbyEngine(); near != "" && !cmd.Flags().Changed("engine") {
		cmd.PrintErrf("warning: using this machine alone; choose --engine %s for the cluster, or --engine local\n", near)
	}
	return e.engine()
}

// announce returns a patience that says when a job has to wait, once.
func announce(cmd *cobra.Command, p cluster.Patience) cluster.Patience {
	var once sync.Once
	p.Waiting = func(reason string) {
		once.Do(func() { cmd.PrintErrf("waiting up to %v: %s\n", p.Timeout, reason) })
	}
	return p
}

// nearbyEngine names an engine that is set up here, and that the user may have meant.
func nearbyEngine() string {
	switch {
	case os.Getenv("RAY_ADDRESS") != "":
		return "ray"
	case os.Getenv("SLURM_JOB_ID") != "" || os.Getenv("SLURM_CONF") != "":
		return "slurm"
	}
	return ""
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
	slow := time.AfterFunc(5*time.Second, func() { cmd.PrintErrf("starting on %s's nodes...\n", n.name) })
	job, err := cluster.StartOnNodes(ctx, n.allNodes(cmd), selection)
	slow.Stop()
	if err != nil {
		return err
	}
	return errors.Join(body(ctx, job), job.Close())
}
