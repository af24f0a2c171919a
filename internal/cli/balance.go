package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/pack"
)

// balanceCommand serves lockstep.balance in Python, which is called at every training step and so
// keeps this process. It answers each request with a line. Both are private to one release.
func balanceCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "balance",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: work(func(cmd *cobra.Command, _ []string) error {
			requests, answers := json.NewDecoder(cmd.InOrStdin()), json.NewEncoder(cmd.OutOrStdout())
			for {
				var request struct {
					Lengths []int32
					pack.Options
				}
				if err := requests.Decode(&request); errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return fmt.Errorf("reading a request: %w", err)
				}
				if err := answers.Encode(balance(request.Lengths, request.Options)); err != nil {
					return err
				}
			}
		}),
	}
}

func balance(lengths []int32, opts pack.Options) map[string]any {
	plan, err := pack.NewStep(lengths, opts)
	if err == nil {
		opts.Accum = plan.Accum
		err = pack.Check(lengths, opts, plan)
	}
	if long, ok := errors.AsType[*pack.TooLongError](err); ok {
		err = hint.With(err, "raise %s, or shorten the samples", long.Option)
	}
	if err != nil {
		return map[string]any{"error": err.Error(), "hint": hint.Of(err)}
	}
	return map[string]any{"samples": plan.Samples, "offsets": plan.Offsets, "filler": plan.Filler}
}
