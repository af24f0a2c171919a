package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
)

func nodesCommand() *cobra.Command {
	var (
		engine engineFlags
		json   bool
	)
	cmd := &cobra.Command{
		Use:     "nodes",
		Short:   "List a cluster's live nodes and their resources",
		Example: "  RAY_ADDRESS=http://localhost:8265 lockstep nodes --engine ray",
		Args:    cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			nodes, err := engine.allNodes(cmd).Nodes(cmd.Context())
			if err != nil {
				return err
			}
			if json {
				return report.JSON(cmd.OutOrStdout(), nodes)
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), report.Nodes(nodes))
			return err
		}),
	}
	cmd.Flags().BoolVar(&json, "json", false, "print the nodes as JSON")
	engine.registerCluster(cmd)
	return cmd
}
