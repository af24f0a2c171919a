package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

type runFlags struct {
	engineFlags
	torchrun torchrunFlags
	logs     logFlags
	outputs  runOutputs
	patience cluster.Patience

	file                             string
	env                              []string
	restarts                         int
	grace, stall, hang               time.Duration
	dryRun, detach, noWatch, requeue bool
}

func runCommand() *cobra.Command {
	r := runFlags{engineFlags: engineFlags{directory: "."}}
	cmd := &cobra.Command{
		Use:   "run [flags] SCRIPT [ARGS...]\n  lockstep run [flags] -f JOB.yaml",
		Short: "Launch and supervise training, in place of torchrun",
		Long: `Launch a PyTorch script on this machine, on Ray or on Slurm. It takes torchrun's flags and gives
the ranks torchrun's environment. A job file describes several roles that form one world.

When a rank fails, the rest are stopped. The first to fail is named with the end of its error
output, and its exit status becomes this command's. When ranks hang, the one that they wait for
is named, with its line.`,
		Example: `  lockstep run --nproc-per-node gpu train.py --lr 3e-4
  lockstep run --engine ray --nnodes 2:4 --nproc-per-node 8 --max-restarts 3 train.py
  lockstep run --engine slurm -f job.yaml --dry-run`,
		DisableFlagsInUseLine: true,
		RunE:                  work(r.run),
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // flags after SCRIPT are its own
	flags.StringVarP(&r.file, "file", "f", "", "run the roles of this YAML `file`")
	r.torchrun.register(flags)
	flags.StringArrayVarP(&r.env, "env", "e", nil, "give the ranks `NAME=value`, or NAME with its value here; repeatable")
	flags.Var((*decimal)(&r.restarts), "max-restarts", "how often to restart all ranks after a failure")
	flags.DurationVar(&r.grace, "grace", 30*time.Second, "how long ranks have to stop after a signal")
	flags.DurationVar(&r.stall, "stall-timeout", 0, "fail if no rank prints for so long")
	flags.DurationVar(&r.hang, "hang-timeout", 0, "fail if a collective has waited for so long")
	flags.BoolVar(&r.noWatch, "no-watch", false, "do not look into the ranks for who is waiting")
	r.outputs.register(flags)
	r.logs.register(flags)
	flags.BoolVar(&r.dryRun, "dry-run", false, "print where the ranks would run, and start nothing")
	r.register(cmd)
	flags.BoolVar(&r.detach, "detach", false, "ray: leave the job running, and print its id for attach and stop")
	flags.BoolVar(&r.requeue, "requeue", false, "in a Slurm batch job: stop before the time limit, and queue the job again")
	flags.DurationVar(&r.patience.Timeout, "timeout", 10*time.Minute, "how long to wait for the nodes")
	flags.DurationVar(&r.patience.LostAfter, "lost-after", 30*time.Second, "how long a node may be out of reach")
	cmd.PreRunE = r.validate
	return cmd
}

func (r *runFlags) validate(cmd *cobra.Command, args []string) error {
	if r.file == "" {
		if err := readPETVariables(cmd.Flags()); err != nil {
			return err
		}
	}
	for i, pair := range r.env {
		if name, _, given := strings.Cut(pair, "="); name == "" {
			return fmt.Errorf("--env must be NAME=value or NAME, not %q", pair)
		} else if value, set := os.LookupEnv(name); !given && !set {
			return hint.With(fmt.Errorf("--env %s has no value to pass on", name), "set it, or write --env %s=value", name)
		} else if !given {
			r.env[i] = name + "=" + value
		}
	}
	if err := r.engineFlags.validate(cmd.Flags()); err != nil {
		return err
	}
	_, detaches := r.engine().(cluster.Detacher)
	switch {
	case r.restarts < 0 || r.stall < 0 || r.hang < 0:
		return errors.New("--max-restarts, --stall-timeout and --hang-timeout cannot be negative")
	case r.grace <= 0 || r.patience.Timeout <= 0 || r.patience.LostAfter <= 0:
		return errors.New("--grace, --timeout and --lost-after must be more than zero")
	case r.detach && !detaches:
		return hint.With(fmt.Errorf("--detach needs --engine %s", engineNames(engineKind.detaches)), "use sbatch on Slurm, and nohup or tmux on one machine")
	case r.detach && r.logs.dir != "" && !strings.HasPrefix(r.logs.dir, "/"):
		return hint.With(errors.New("a detached job writes its logs on the cluster's head"), "give --log-dir an absolute path there")
	case r.file == "" && len(args) == 0:
		return errors.New("there is nothing to run: give a script, or a job file with -f")
	case r.file == "" && (strings.HasSuffix(args[0], ".yaml") || strings.HasSuffix(args[0], ".yml")):
		return hint.With(fmt.Errorf("%s is not a script", args[0]), "put -f before a job file")
	case r.file != "" && len(args) > 0:
		return hint.With(fmt.Errorf("a job file has its own commands, so %q has no place", args[0]), "leave out -f or the arguments; --env sets a variable for all roles")
	}
	return cmp.Or(r.torchrun.validate(cmd.Flags(), r), r.logs.validate(), r.outputs.validate(r.detach))
}

func (r *runFlags) run(cmd *cobra.Command, args []string) error {
	engine := r.engine()
	job, err := r.job(cmd, args, engine)
	if err == nil {
		err = checkScripts(job, engine, r.file != "")
	}
	r.outputs.Subject = cmp.Or(r.file, strings.Join(args, " "))
	switch {
	case err != nil:
		return err
	case r.dryRun:
		seats, err := launch.Preview(cmd.Context(), engine, job)
		if err == nil {
			_, err = io.WriteString(cmd.OutOrStdout(), report.Placement(job, seats))
		}
		return r.explain(err)
	case r.detach:
		return r.explain(detach(cmd, engine, detachedJob{r.name, job, r.patience, r.outputs}))
	}
	options := launch.Options{Patience: r.patience}
	if r.requeue {
		kind, _ := findEngine(engineKind.requeues) // which need not be the one that runs the ranks
		options.Requeue = kind.build(r.engineFlags).(cluster.Requeuer)
	}
	return r.explain(supervise(cmd, engine, job, options, r.outputs))
}

// job puts together the script or the file, and the flags, which override the file.
func (r *runFlags) job(cmd *cobra.Command, args []string, engine cluster.Engine) (job launch.Job, err error) {
	if r.file != "" {
		job, err = readJob(r.file)
	} else {
		job, err = r.torchrun.job(cmd, args, engine)
	}
	if err != nil {
		return job, err
	}
	traits := cluster.TraitsOf(engine)
	for i := range job.Roles {
		role := &job.Roles[i]
		role.Env = slices.Concat(role.Env, r.env)
		if traits.OneMachine {
			role.Resources.CPUs = 0 // one machine's ranks take turns
		}
	}
	changed := cmd.Flags().Changed
	if changed("max-restarts") {
		job.MaxRestarts = r.restarts
	}
	if changed("grace") || job.Grace == 0 {
		job.Grace = r.grace
	}
	if changed("stall-timeout") {
		job.StallTimeout = r.stall
	}
	if changed("hang-timeout") {
		job.HangTimeout = r.hang
	}
	job.NoWatch = r.noWatch
	job.MasterPort, job.ID = cmp.Or(job.MasterPort, r.torchrun.masterPort), r.torchrun.id
	job.Python = findPython(traits.SharedFiles)
	job.LogDir, job.Hide = r.logs.directory(), r.logs.hidden()
	r.logs.warn(cmd, job)
	warnOfWaste(cmd, job, traits)
	if traits.SharedFiles && !traits.OneMachine {
		job.Dir, err = os.Getwd() // or a node that lacks it would run them in /tmp
	}
	return job, err
}

func readJob(path string) (launch.Job, error) {
	const fix = "give -f the path of a job file"
	file, err := os.Open(path)
	if err != nil {
		return launch.Job{}, unreadable(err, fix)
	}
	defer file.Close()
	job, err := launch.ReadJob(path, file)
	return job, unreadable(err, fix)
}

// explain adds to the engine's advice how a job that does not fit came to ask for so much.
func (r *runFlags) explain(err error) error {
	if !errors.Is(err, cluster.ErrNeverFits) {
		return err
	}
	fix := hint.Fix(err)
	if r.file == "" {
		fix = hint.Textf("%s%shint: the job's size comes from --nnodes, --nproc-per-node, --gpus-per-proc and --cpus-per-proc", fix, hint.Break)
	}
	if more := cluster.TraitsOf(r.engine()).MoreRoom; more != "" {
		fix = hint.Textf("%s%shint: %s", fix, hint.Break, more)
	}
	return hint.With(err, "%s", fix)
}

// supervise runs a job, and passes it this process's signals.
func supervise(cmd *cobra.Command, engine cluster.Engine, job launch.Job, options launch.Options, outputs runOutputs) error {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer close(signals)
	defer signal.Stop(signals)
	// Or a write to a closed pipe would end this process, and so kill the ranks without grace.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var summary *launch.Summary
	options.Stdout, options.Stderr, options.Signals = cmd.OutOrStdout(), cmd.ErrOrStderr(), withoutRepeats(signals)
	options.Patience, options.Summary = announce(cmd, options.Patience), func(s *launch.Summary) { summary = s }
	err := launch.Run(cmd.Context(), engine, job, options)
	err = errors.Join(err, outputs.save(summary, err))
	if failure, ok := errors.AsType[*launch.Failure](err); ok {
		return exitWith{err, failure.Code}
	}
	return err
}

// repeatWithin is less time than a person takes to press Ctrl-C twice on purpose.
const repeatWithin = 100 * time.Millisecond

// withoutRepeats drops a signal that arrives twice in quick succession. The command timeout signals both
// its child and its process group, and a second SIGINT would kill the ranks as they save a checkpoint.
func withoutRepeats(signals <-chan os.Signal) <-chan os.Signal {
	distinct := make(chan os.Signal, cap(signals))
	go func() {
		lastReceived := map[os.Signal]time.Time{}
		for s := range signals {
			if time.Since(lastReceived[s]) > repeatWithin && len(distinct) < cap(distinct) {
				lastReceived[s] = time.Now()
				distinct <- s
			}
		}
	}()
	return distinct
}
