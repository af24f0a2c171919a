package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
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
	flags.StringVar(&t.id, "rdzv-id", "", "the job's TORCHELASTIC_RUN_ID, and the `name` of its log directory")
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
	case cluster.TraitsOf(r.engine()).OneMachine:
		return t.validateRendezvous(r.restarts)
	case t.nodeRank != 0 || t.masterAddr != "" || t.endpoint != "":
		return hint.With(fmt.Errorf("--engine %s chooses the nodes and where they meet", r.name),
			"leave out --node-rank, --master-addr and --rdzv-endpoint, and run the command once")
	}
	return nil
}

// validateRendezvous checks a job whose nodes the user launches, and settles where they meet.
func (t *torchrunFlags) validateRendezvous(restarts int) error {
	instead := "choose --engine " + engineNames(engineKind.isCluster) + ", which start all nodes"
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
		return hint.With(errors.New("--max-restarts cannot restart nodes that were launched separately"), "%s", instead)
	default:
		t.masterPort, t.id = cmp.Or(t.masterPort, 29500), cmp.Or(t.id, "none") // the same on all, as in torchrun
	}
	return nil
}

// job makes a job of one script.
func (t *torchrunFlags) job(cmd *cobra.Command, args []string, engine cluster.Engine) (launch.Job, error) {
	script := launch.Script{Command: args, NprocPerNode: t.nproc, Nodes: t.maxNodes, MinNodes: t.minNodes, NodeRank: t.nodeRank}
	if t.module {
		script.Command = slices.Concat([]string{"python", "-m"}, args)
	} else if !t.noPython {
		script.Command = slices.Concat([]string{"python"}, args)
	}
	if t.role != "default" {
		script.Role = t.role
	}
	if cmd.Flags().Changed("gpus-per-proc") {
		script.GPUsPerProc = &t.each.GPUs
	}
	if cmd.Flags().Changed("cpus-per-proc") {
		script.CPUsPerProc = &t.each.CPUs
	}
	job, err := script.Job(cmd.Context(), engine)
	job.MasterAddr = t.masterAddr
	return job, err
}
