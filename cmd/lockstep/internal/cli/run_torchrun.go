package cli

import (
	"errors"
	"fmt"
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
	backend, endpoint, conf      string
	standalone, module, noPython bool
	each                         cluster.Resources

	minNodes, maxNodes int
	rendezvous         *launch.Rendezvous
	named              bool // the user has chosen the job's id
}

// honoured are the flags that mean what they do to torchrun.
var honoured = []string{
	"nproc-per-node", "nnodes", "node-rank", "master-addr", "master-port", "standalone", "max-restarts", "role", "module", "no-python",
	"rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "log-dir", "tee", "redirects", "local-ranks-filter",
}

// scriptOnly are the flags whose work a job file does itself.
var scriptOnly = []string{
	"nproc-per-node", "nnodes", "node-rank", "master-addr", "rdzv-endpoint", "role", "module", "no-python", "gpus-per-proc", "cpus-per-proc",
}

// needless are torchrun's flags that tune what Lockstep does not do: polling and forking.
// They are accepted, and change nothing.
var needless = []string{"monitor-interval", "start-method", "exit-barrier-timeout"}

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
	flags.StringVar(&t.nnodes, "nnodes", "1", "the `number` of nodes, or MIN:MAX to shrink and grow as they go and return")
	flags.BoolVarP(&t.module, "module", "m", false, "run SCRIPT as a module, as python -m does")
	flags.BoolVar(&t.noPython, "no-python", false, "run SCRIPT as a program")
	flags.StringVar(&t.role, "role", "", "the ranks' ROLE_NAME, and the `name` in their labels")
	flags.BoolVar(&t.standalone, "standalone", false, "meet on a free port, which is the default for one node")
	flags.Var((*decimal)(&t.nodeRank), "node-rank", "local: this node's place among --nnodes that you launch yourself")
	flags.StringVar(&t.masterAddr, "master-addr", "", "local: the `address` of node 0")
	flags.Var((*decimal)(&t.masterPort), "master-port", "the `port` on which the ranks meet (default a free one); with --node-rank, on which the launchers meet (default 29500)")
	flags.StringVar(&t.backend, "rdzv-backend", "static", "local: c10d to have the nodes' launchers find their own places")
	flags.StringVar(&t.endpoint, "rdzv-endpoint", "", "local: the `HOST:PORT` of the launcher at which they meet")
	flags.StringVar(&t.id, "rdzv-id", "", "the job's `name`, for its launchers, its ranks and its log directory")
	flags.Float64Var(&t.each.GPUs, "gpus-per-proc", 0, "GPUs to reserve for a rank (default 1 on a cluster that has any)")
	flags.Float64Var(&t.each.CPUs, "cpus-per-proc", 0, "CPUs to reserve for a rank (default 1, or on Slurm its GPUs' share)")

	hidden := pflag.NewFlagSet("", pflag.ContinueOnError)
	hidden.StringVar(&t.conf, "rdzv-conf", "", "")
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
	for _, name := range honoured {
		variable := "PET_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		if value := os.Getenv(variable); value != "" && !flags.Changed(name) {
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

	least, most, ranged := strings.Cut(strings.ReplaceAll(t.nnodes, " ", ""), ":")
	t.minNodes, _ = strconv.Atoi(least)
	if t.maxNodes = t.minNodes; ranged {
		t.maxNodes, _ = strconv.Atoi(most)
	}
	t.nproc = strings.TrimSpace(t.nproc)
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
		return t.settleRendezvous(flags, &r.patience)
	case t.nodeRank != 0 || t.masterAddr != "" || t.endpoint != "":
		return hint.With(fmt.Errorf("--engine %s chooses the nodes and where they meet", r.name),
			"leave out --node-rank, --master-addr and --rdzv-endpoint, and run the command once")
	}
	return nil
}

// job makes a job of one script.
func (t *torchrunFlags) job(cmd *cobra.Command, args []string, engine cluster.Engine) (launch.Job, error) {
	script := launch.Script{Command: args, NprocPerNode: t.nproc, Nodes: t.maxNodes, MinNodes: t.minNodes}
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
	if t.rendezvous != nil && !t.named {
		t.rendezvous.Program = describeProgram(cmd.Context(), script.Command)
	}
	job, err := script.Job(cmd.Context(), engine)
	job.MasterAddr, job.Rendezvous = t.masterAddr, t.rendezvous
	return job, err
}
