// Package cli is the lockstep command line, one file a command.
//
// Results go to standard output; progress, warnings and errors go to standard error.
package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2
)

// Main runs the command in os.Args and returns its exit status.
func Main() int {
	cluster.Init()
	cmd, err := rootCommand().ExecuteC()
	if err == nil {
		return exitDone
	}
	status, fix := exitFailed, hint.Fix(err)
	if _, ok := errors.AsType[failure](err); !ok {
		status = exitUsage
		if fix == nil {
			fix = hint.Textf("see '%s --help'", cmd.CommandPath())
		}
	}
	if chosen, ok := errors.AsType[exitWith](err); ok {
		status = chosen.status
	}
	say(cmd, "lockstep", hint.Message(err))
	if fix != nil {
		say(cmd, "hint", fix)
	}
	return status
}

func rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := &cobra.Command{
		Use:   "lockstep",
		Short: "Plan distributed training so that no rank waits for another",
		Example: `  lockstep pack train.jsonl --ranks 8 --max-tokens 16384
  lockstep run --nproc-per-node 8 train.py`,
		Version:       version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, cmd := range commands {
			cmd.GroupID = title
			explainArgs(cmd)
			root.AddCommand(cmd)
		}
	}
	group("Batches", packCommand(), lengthsCommand())
	run := runCommand()
	group("Jobs and clusters", run, attachCommand(), stopCommand(), driveCommand(), nodesCommand(), execCommand(), cpCommand())
	group("Weights", scheduleCommand(), reshardCommand(), offloadCommand())
	root.AddCommand(versionCommand(), serveCommand())
	root.SetVersionTemplate(versionLine())
	root.SetGlobalNormalizationFunc(hyphenate)
	run.SetGlobalNormalizationFunc(abbreviate)
	root.SetFlagErrorFunc(explainFlagError)
	addCompletion(root)
	root.InitDefaultHelpCmd()
	if help, _, err := root.Find([]string{"help"}); err == nil {
		help.Args = func(_ *cobra.Command, topic []string) error { // or an unknown one would succeed
			_, _, err := root.Find(topic)
			return err
		}
	}
	return root
}

// A failure is an error from a command's own work. Any other error comes from
// parsing or validating the command line, and is wrong usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

// An exitWith is a failure that hands on the exit status of the user's own program.
type exitWith struct {
	error
	status int
}

func (e exitWith) Unwrap() error { return e.error }

// work adapts a command's body to cobra's RunE, marking its errors as failures.
// Checks of the command line belong in Args or PreRunE.
func work(body func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := body(cmd, args); err != nil {
			return failure{err}
		}
		return nil
	}
}
