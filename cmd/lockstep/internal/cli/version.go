package cli

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"
)

// version is the release of the binary and of the Python package, whose build reads this line.
const version = "0.1.0"

func versionLine() string {
	return fmt.Sprintf("lockstep %s %s/%s\n", version, runtime.GOOS, runtime.GOARCH)
}

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the release and the platform",
		Example: "  lockstep version",
		Args:    cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprint(cmd.OutOrStdout(), versionLine())
			return err
		}),
	}
	explainArgs(cmd)
	return cmd
}
