package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// torchrunFlags describe a job of one script, in torchrun's words.
type torchrunFlags struct {
	nproc, nnodes, role, id      string
	masterAddr                   string
	nodeRank, masterPort         int
	backend, endpoint            string
	standalone, module, noPython bool
	each                         cluster.Resources

	minNodes, maxNodes int
}

// scriptOnly are the flags whose work a job file does itself.
var scriptOnly = []string{
	"nproc-per-node", "nproc", "nnodes", "nnode", "node-rank", "master-addr", "rdzv-endpoint", "role", "module", "no-python", "gpus-per-proc", "cpus-per-proc",
}

// needless are torchrun's flags that tune what Lockstep does not do: polling, forking, and a
// rendezvous of launchers. They are accepted, and change nothing.
var needless = []string{"monitor-interval", "start-method", "rdzv-conf", "exit-barrier-timeout"}

// refused are torchrun's flags that cannot be honoured, each with what to do instead.
var refused = []struct {
	name, instead string
	isSwitch      bool
}{
	{"run-path", "leave it out: the script runs as Python's main module", true},
	{"virtual-local-rank", "use LOCAL_RANK or LOCKSTEP_DEVICE as the device's index", true},
	{"local-addr", "use --master-addr; with an engine, each node's own address is used", false},
	{"numa-binding", "run --no-python numactl ... python SCRIPT", false},
	{"shutdown-timeout", "use --grace, as in --grace 60s", false},
	{"signals-to-handle", "leave it out: SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 are all passed on", false},
	{"logs-specs", "use --log-dir", false},
	{"log-line-prefix-template", "leave it out: each line has its rank, and --role adds a name", false},
	{"event-log-handler", "leave it out: restarts and failures go to standard error", false},
	{"duplicate-stdout-filters", "use --log-dir, and grep its files", false},
	{"duplicate-stderr-filters", "use --log-dir, and grep its files", false},
}

func (t *torchrunFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&t.nproc, "nproc-per-node", "1", "ranks on each node: a `number`, gpu, cpu or auto")
	flags.StringVar(&t.nnodes, "nnodes", "1", "the `number` of nodes, or MIN:MAX to go on when some are lost")
	flags.BoolVarP(&t.module, "module", "m", false, "run SCRIPT as a module, as python -m does")
	flags.BoolVar(&t.noPython, "no-python", false, "run SCRIPT as a program")
	flags.StringVar(&t.role, "role", "", "the ranks' ROLE_NAME, and the `name` in their labels")
	flags.BoolVar(&t.standalone, "standalone", false, "meet on a free port, which is the default for one node")
	flags.IntVar(&t.nodeRank, "node-rank", 0, "local: this node's place among --nnodes that you launch yourself")
	flags.StringVar(&t.masterAddr, "master-addr", "", "local: the `address` of node 0")
	flags.IntVar(&t.masterPort, "master-port", 0, "the `port` on which the ranks meet (default a free one, or 29500 with --node-rank)")
	flags.StringVar(&t.id, "rdzv-id", "", "the job's TORCHELASTIC_RUN_ID, and the `name` of its log folder")
	flags.Float64Var(&t.each.GPUs, "gpus-per-proc", 0, "GPUs to reserve for a rank (default 1 on a cluster that has any)")
	flags.Float64Var(&t.each.CPUs, "cpus-per-proc", 0, "CPUs to reserve for a rank (default 1, or on Slurm its GPUs' share)")

	hidden := pflag.NewFlagSet("", pflag.ContinueOnError)
	hidden.StringVar(&t.backend, "rdzv-backend", "static", "")
	hidden.StringVar(&t.endpoint, "rdzv-endpoint", "", "")
	hidden.StringVar(&t.nproc, "nproc", "1", "") // the abbreviations that people use
	hidden.StringVar(&t.nnodes, "nnode", "1", "")
	for _, name := range needless {
		hidden.String(name, "", "")
	}
	for _, flag := range refused {
		if flag.isSwitch {
			hidden.Bool(flag.name, false, "")
		} else {
			hidden.String(flag.name, "", "")
		}
	}
	hidden.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
	flags.AddFlagSet(hidden)
}

// readPETVariables takes defaults as torchrun does, which is how Kubeflow configures it.
func readPETVariables(flags *pflag.FlagSet) error {
	for _, name := range []string{
		"nproc-per-node", "nnodes", "node-rank", "master-addr", "master-port", "standalone", "max-restarts", "role", "module", "no-python",
		"rdzv-backend", "rdzv-endpoint", "rdzv-id", "log-dir", "tee", "redirects", "local-ranks-filter",
	} {
		variable := "PET_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		abbreviated := name == "nproc-per-node" && flags.Changed("nproc") || name == "nnodes" && flags.Changed("nnode")
		if value := os.Getenv(variable); value != "" && !flags.Changed(name) && !abbreviated {
			if err := flags.Set(name, value); err != nil {
				return fmt.Errorf("%s: %w", variable, err)
			}
		}
	}
	return nil
}

func (t *torchrunFlags) validate(flags *pflag.FlagSet, r *runFlags) error {
	for _, flag := range refused {
		if flags.Changed(flag.name) {
			return hint.With(fmt.Errorf("torchrun's --%s is not supported", flag.name), "%s", flag.instead)
		}
	}
	if i := slices.IndexFunc(scriptOnly, flags.Changed); i >= 0 && r.file != "" {
		return hint.With(fmt.Errorf("--%s does not go with -f", scriptOnly[i]), "the job file gives each role's command, count and resources")
	}

	least, most, ranged := strings.Cut(t.nnodes, ":")
	t.minNodes, _ = strconv.Atoi(least)
	if t.maxNodes = t.minNodes; ranged {
		t.maxNodes, _ = strconv.Atoi(most)
	}
	count, _ := strconv.Atoi(t.nproc)
	switch {
	case t.minNodes < 1 || t.maxNodes < t.minNodes:
		return fmt.Errorf("--nnodes must be a number from 1 up, or MIN:MAX, not %q", t.nnodes)
	case count < 1 && !slices.Contains([]string{"gpu", "cpu", "auto"}, t.nproc):
		return fmt.Errorf("--nproc-per-node must be a number from 1 up, gpu, cpu or auto, not %q", t.nproc)
	case t.module && t.noPython:
		return errors.New("--module needs Python, so it does not go with --no-python")
	case t.standalone && t.maxNodes > 1:
		return hint.With(fmt.Errorf("--standalone is for one node, and --nnodes is %s", t.nnodes), "leave out --standalone")
	case r.name == "local":
		return t.validateRendezvous(r.restarts)
	case t.nodeRank != 0 || t.masterAddr != "" || t.endpoint != "":
		return hint.With(fmt.Errorf("--engine %s chooses the nodes and where they meet", r.name),
			"leave out --node-rank, --master-addr and --rdzv-endpoint, and run the command once")
	}
	return nil
}

// validateRendezvous checks a job whose nodes the user launches, and settles where they meet.
func (t *torchrunFlags) validateRendezvous(restarts int) error {
	const instead = "choose --engine ray or slurm, which start all nodes"
	switch {
	case t.minNodes < t.maxNodes || t.backend != "static" && t.maxNodes > 1:
		return hint.With(errors.New("elastic rendezvous is not supported"), "%s; or on each of a fixed number of nodes, give --node-rank and --master-addr", instead)
	case t.nodeRank < 0 || t.nodeRank >= t.maxNodes:
		return fmt.Errorf("--node-rank must be from 0 to %d, since --nnodes is %d", t.maxNodes-1, t.maxNodes)
	case t.standalone:
		t.masterAddr, t.masterPort = "", 0
	case t.backend == "static" && t.endpoint != "":
		host, port, err := net.SplitHostPort(t.endpoint)
		if t.masterPort, _ = strconv.Atoi(port); err != nil || t.masterPort == 0 && port != "0" {
			return fmt.Errorf("--rdzv-endpoint must be HOST:PORT, not %q", t.endpoint)
		}
		t.masterAddr = host
	}
	switch {
	case t.masterPort < 0 || t.masterPort > math.MaxUint16:
		return fmt.Errorf("--master-port must be from 1 to 65535, not %d", t.masterPort)
	case t.maxNodes == 1:
	case t.masterAddr == "":
		return hint.With(fmt.Errorf("--nnodes %d needs a way to reach the other nodes", t.maxNodes), "%s; or on each node, give --node-rank and --master-addr", instead)
	case restarts > 0:
		return hint.With(errors.New("--max-restarts cannot restart nodes that were launched separately"), instead)
	default:
		t.masterPort, t.id = cmp.Or(t.masterPort, 29500), cmp.Or(t.id, "none") // the same on all, as in torchrun
	}
	return nil
}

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
