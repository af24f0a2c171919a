package cli

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

func execCommand() *cobra.Command {
	var nodes nodeFlags
	cmd := &cobra.Command{
		Use:   "exec [flags] -- CMD [ARGS...]",
		Short: "Run a command on every node",
		Long: `Run a command on every node at once, even while jobs hold all the CPUs. Each line of output
is labelled with its node, and each failure is listed at the end.

No shell reads the arguments. For pipes or variables, run sh -c '...'.`,
		Example: `  lockstep exec --engine ray -- nvidia-smi -L
  lockstep exec --engine slurm --nodes gpu1,gpu2 -- df -h /scratch`,
		Args: cobra.MinimumNArgs(1),
		RunE: work(func(cmd *cobra.Command, args []string) error {
			return nodes.onNodes(cmd, func(ctx context.Context, job *cluster.Job) error {
				console := label.NewConsole(cmd.OutOrStdout(), cmd.ErrOrStderr())
				err := cluster.RunAll(ctx, job.Workers, func(w *cluster.Worker) cluster.Command {
					return cluster.Command{
						Args:   args,
						Stdout: console.Writer(label.Stdout, w.Node.Name),
						Stderr: console.Writer(label.Stderr, w.Node.Name),
					}
				})
				err = errors.Join(console.Close(), countFailures(err, len(job.Workers)))
				const notFound = 127
				if exit, ok := errors.AsType[*cluster.ExitError](err); ok && exit.Code == notFound && strings.Contains(args[0], " ") {
					return hint.With(err, "no shell splits the command: leave out the quotes, or put sh -c before them")
				}
				return err
			})
		}),
	}
	cmd.Flags().SetInterspersed(false) // flags after CMD are its own
	nodes.register(cmd)
	return cmd
}

// countFailures heads a joined error, which lists a failure a line, with their number.
func countFailures(err error, nodes int) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok && nodes > 1 {
		return hint.Errorf("%d of %d nodes failed:%s%w", len(joined.Unwrap()), nodes, hint.Break, err)
	}
	return err
}
