package cli

import (
	"cmp"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// job makes a job of one script, sized for the engine's nodes.
func (t *torchrunFlags) job(cmd *cobra.Command, args []string, engine cluster.Engine, engineName string) (job launch.Job, err error) {
	nodes, err := engine.Nodes(cmd.Context())
	if err != nil {
		return job, err
	}
	role := launch.Role{Command: t.command(args, engineName)}
	if t.role != "default" {
		role.Name = t.role
	}
	if role.Count, role.Resources, err = t.size(cmd.Flags(), typical(nodes, t.minNodes), engineName); err != nil {
		return job, err
	}

	job = launch.Job{Roles: []launch.Role{role}, Nodes: t.maxNodes, MinNodes: t.minNodes, MasterAddr: t.masterAddr}
	if engineName == "local" && t.maxNodes > 1 {
		job.Nodes, job.MinNodes, job.Part = 1, 1, &launch.Part{NodeRank: t.nodeRank, Nodes: t.maxNodes}
	}
	return job, nil
}

func (t *torchrunFlags) command(args []string, engineName string) []string {
	if t.module {
		return slices.Concat([]string{"python", "-m"}, args)
	}
	script := args[0]
	if here, _ := os.Getwd(); engineName == "ray" && filepath.IsAbs(script) {
		if inside, err := filepath.Rel(here, script); err == nil && filepath.IsLocal(inside) {
			script = "./" + inside // the nodes have the folder under another path
		}
	}
	if t.noPython {
		return slices.Concat([]string{script}, args[1:])
	}
	return slices.Concat([]string{"python", script}, args[1:])
}

// typical returns what each of the best so many nodes has at least.
func typical(nodes []cluster.Node, count int) cluster.Resources {
	nodes = slices.SortedFunc(slices.Values(nodes), func(a, b cluster.Node) int {
		return cmp.Or(cmp.Compare(b.Total.GPUs, a.Total.GPUs), cmp.Compare(b.Total.CPUs, a.Total.CPUs))
	})
	least := cluster.Resources{CPUs: math.MaxInt32}
	for _, node := range nodes[:min(count, len(nodes))] {
		least = cluster.Resources{CPUs: min(least.CPUs, node.Total.CPUs), GPUs: node.Total.GPUs}
	}
	return least
}

// size returns how many ranks a node runs, and what each reserves. Like torchrun, the local
// engine reserves nothing unless it is asked to.
func (t *torchrunFlags) size(flags *pflag.FlagSet, node cluster.Resources, engineName string) (count int, each cluster.Resources, err error) {
	each = t.each
	if !flags.Changed("gpus-per-proc") && engineName != "local" {
		each.GPUs = min(math.Floor(node.GPUs), 1)
	}
	switch count, _ = strconv.Atoi(t.nproc); {
	case t.nproc == "gpu" && node.GPUs < 1:
		return 0, each, hint.With(errors.New("--nproc-per-node gpu found no GPU"), "give a number, or auto; 'lockstep nodes --engine %s' lists what there is", engineName)
	case t.nproc == "gpu" || t.nproc == "auto" && node.GPUs >= 1:
		if share := cmp.Or(each.GPUs, 1); share < 1 { // which cannot lie across two GPUs
			count = int(node.GPUs) * int(1/share)
		} else {
			count = max(int(node.GPUs/share), 1)
		}
	case count == 0:
		count, each.GPUs = max(int(node.CPUs/cmp.Or(each.CPUs, 1)), 1), t.each.GPUs
	}
	if !flags.Changed("cpus-per-proc") {
		each.CPUs = 1
		if engineName == "slurm" && node.GPUs > 0 { // which confines a rank to what it has reserved
			each.CPUs = max(math.Floor(node.CPUs*min(each.GPUs/node.GPUs, 1)), 1)
		}
	}
	return count, each, nil
}
