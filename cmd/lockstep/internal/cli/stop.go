package cli

import (
	"github.com/spf13/cobra"
)

func stopCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stop ID",
		Short: "Stop a detached job",
		Long: `Stop a job that 'lockstep run --detach' started on the Ray cluster at RAY_ADDRESS, and wait for
its end. The ranks get SIGTERM, and the job's grace period to save their work.`,
		Example: "  lockstep stop lockstep-run-4fq7c2mzp5ka3hne",
		Args:    cobra.ExactArgs(1),
		RunE: work(func(cmd *cobra.Command, args []string) error {
			stopped, err := detacher().Stop(cmd.Context(), args[0])
			if err == nil && !stopped {
				warn(cmd, "job %s had ended already", args[0])
			}
			return err
		}),
	}
}
