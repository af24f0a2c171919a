package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/estimate"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/pack"
)

// planOnlyFlags shape or save a plan of Lockstep's own steps, which --batch-size does not make.
var planOnlyFlags = []string{
	"layout", "order", "drop-last", "context-parallel", "align", "max-samples",
	"group-size", "group-column", "groups", "output", "report",
}

func (f *packFlags) recipe() estimate.Recipe {
	return estimate.Recipe{BatchSize: f.batchSize, Options: f.opts}
}

// validateEstimate checks the flags that go with --batch-size, and fills in their defaults.
func (f *packFlags) validateEstimate(cmd *cobra.Command) error {
	flags := cmd.Flags()
	for _, name := range planOnlyFlags {
		if flags.Changed(name) {
			return hint.With(fmt.Errorf("--%s cannot go with --batch-size, which counts a recipe's own steps and makes no plan", name),
				"leave out --%s, or plan an epoch with --ranks and --max-tokens in place of --batch-size", name)
		}
	}
	if flags.Changed("max-tokens") && f.opts.MaxTokens < 1 {
		return fmt.Errorf("--max-tokens must be at least 1, not %d", f.opts.MaxTokens)
	}
	if !flags.Changed("ranks") {
		f.opts.Ranks = 1
	}
	if !flags.Changed("too-long") {
		f.opts.TooLong = pack.TooLongTruncate // as a recipe's max_length does
	}
	return f.recipe().Validate()
}

// runEstimate prints the padded, real and computed tokens of the recipe's steps.
func (f *packFlags) runEstimate(cmd *cobra.Command, args []string) error {
	recipe := f.recipe()
	f.data.Sample = recipe.Sample()
	table, err := f.data.read(cmd, args)
	if err != nil {
		return err
	}
	tokens, err := recipe.Count(table)
	if err != nil {
		return locate(err, table, describeFiles(args))
	}
	return f.out.print(cmd, result{
		summary:  report.Estimate(tokens, recipe),
		figures:  tokens,
		warnings: wordWarnings(report.EstimateWarnings(tokens, recipe)),
	})
}
