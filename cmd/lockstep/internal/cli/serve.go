package cli

import (
	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/serve"
)

// serveCommand is how the Python package reaches the planners.
func serveCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "serve",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			return serve.Serve(cmd.InOrStdin(), cmd.OutOrStdout())
		}),
	}
}
