package cli

import (
	"errors"

	"github.com/spf13/cobra"
)

// choices are the values that the shell offers for a flag, in any command that has it.
var choices = map[string][]string{
	"engine":         {"local", "ray", "slurm"},
	"nproc-per-node": {"gpu", "cpu", "auto"},
	"too-long":       {"error", "truncate", "drop", "split"},
	"order":          {"shuffled", "given"},
	"layout":         {"packed", "padded"},
	"attention":      {"quadratic", "linear"},
	"policy":         {"best", "belady", "fifo"},
}

// addCompletion gives the root cobra's completion command, and teaches it the choices.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		if cmd.Name() == "completion" {
			cmd.Short = "Print a shell's completion script"
			cmd.Example = "  source <(lockstep completion bash)"
			// Cobra would print the help and succeed, and the shell would run that.
			cmd.Args = cobra.ArbitraryArgs
			cmd.RunE = func(*cobra.Command, []string) error {
				return errors.New("the shell must be bash, zsh, fish or powershell")
			}
		}
		for name, values := range choices {
			if cmd.Flags().Lookup(name) != nil {
				// This fails only for a flag that is absent, or has been registered before.
				_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp))
			}
		}
	}
}
