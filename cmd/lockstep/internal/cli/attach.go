package cli

import (
	"fmt"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/internal/hint"
)

func attachCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "attach ID",
		Short: "Follow the output of a detached job",
		Long: `Print the output of a job that 'lockstep run --detach' started on the Ray cluster at RAY_ADDRESS,
from its start to its end, and exit with its status. Ctrl-C leaves the job running.`,
		Example: "  lockstep attach $(lockstep run --engine ray --detach train.py)",
		Args:    cobra.ExactArgs(1),
		RunE: work(func(cmd *cobra.Command, args []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT)
			defer stop()
			code, err := detacher().Attach(ctx, args[0], cmd.OutOrStdout())
			switch {
			case ctx.Err() != nil:
				return exitWith{hint.With(fmt.Errorf("left job %s running", args[0]), "'lockstep stop %s' ends it", args[0]), 128 + int(syscall.SIGINT)}
			case code != 0:
				return exitWith{fmt.Errorf("job %s exited with status %d", args[0], code), code}
			}
			return err
		}),
	}
}
