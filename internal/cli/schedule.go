package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/internal/report"
)

type scheduleFlags struct {
	opts   collective.Options
	output string
	json   bool
}

func scheduleCommand() *cobra.Command {
	var f scheduleFlags
	cmd := &cobra.Command{
		Use:   "schedule TASKS.json",
		Short: "Order blocking transfers so that they cannot hang",
		Long: `Put tasks in one order that ends soon. If each actor runs its own tasks in that order,
nothing can deadlock and no barrier is needed. Without -o, only the summary is printed.

TASKS.json, or - for standard input, looks like this:

  {"tasks": [{"id": "a", "actors": ["s0", "r1"], "cost": 34},
             {"id": "b", "actors": ["r1", "r2"], "cost": 34, "after": ["a"]}]}

A task holds all its actors for its cost, a whole number in any unit that is 1 if missing.
It starts only when the tasks in "after" have ended.`,
		Example: `  lockstep schedule tasks.json -o plan.json
  lockstep schedule tasks.json --waves --effort 7`,
		Args:    cobra.ExactArgs(1),
		PreRunE: f.validate,
		RunE:    work(f.run),
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.BoolVar(&f.opts.Waves, "waves", false, "plan waves of tasks that share no actor, with a barrier after each")
	flags.IntVar(&f.opts.Effort, "effort", collective.DefaultEffort, "from 1 to 9; each level searches up to three times as long")
	flags.StringVarP(&f.output, "output", "o", "", "write the plan to this JSON `file`")
	flags.BoolVar(&f.json, "json", false, "print the summary as JSON")
	return cmd
}

func (f *scheduleFlags) validate(*cobra.Command, []string) error {
	if f.opts.Effort == 0 { // which the library reads as the default
		return fmt.Errorf("--effort must be from %d to %d, not 0", collective.MinEffort, collective.MaxEffort)
	}
	if f.output == "-" {
		return errors.New("the plan cannot go to standard output, which has the summary; give -o a file")
	}
	return f.opts.Validate()
}

func (f *scheduleFlags) run(cmd *cobra.Command, args []string) error {
	if err := planfile.CheckPath(f.output, args); err != nil {
		return err
	}
	tasks, err := planfile.ReadTasks(args[0], cmd.InOrStdin())
	if err != nil {
		return err
	}
	for _, warning := range report.ScheduleWarnings(tasks.Ignored) {
		cmd.PrintErrln("warning:", warning)
	}
	plan, err := collective.NewPlan(tasks.List, f.opts)
	if err != nil {
		return tasks.Locate(err)
	}

	check := func() error {
		if err := collective.Check(tasks.List, f.opts, plan); err != nil {
			return hint.With(err, "this is a bug in Lockstep; please report it with the tasks and the flags")
		}
		return nil
	}
	if f.output == "" {
		err = check()
	} else {
		err = planfile.Save(f.output, func(w io.Writer) error { return planfile.EncodeSchedule(w, tasks, plan) }, check)
	}
	if err != nil {
		return err
	}
	if f.json {
		return report.JSON(cmd.OutOrStdout(), plan.Summary)
	}
	_, err = fmt.Fprint(cmd.OutOrStdout(), report.Schedule(plan))
	return err
}
