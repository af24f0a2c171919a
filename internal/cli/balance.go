package cli

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/pack"
)

// balanceCommand serves lockstep.balance in Python, which calls it at every training step and so
// cannot wait for files. What passes between them is private to one release.
func balanceCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "balance",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			var request struct {
				Lengths []int32
				pack.Options
			}
			if err := json.NewDecoder(cmd.InOrStdin()).Decode(&request); err != nil {
				return fmt.Errorf("reading the request: %w", err)
			}
			plan, err := pack.NewStep(request.Lengths, request.Options)
			if err != nil {
				return err
			}
			request.Accum = plan.Accum
			if err := pack.Check(request.Lengths, request.Options, plan); err != nil {
				return err
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(map[string][]int32{
				"samples": plan.Samples, "offsets": plan.Offsets, "filler": append([]int32{}, plan.Filler...),
			})
		}),
	}
}
