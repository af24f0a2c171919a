package cli

import (
	"cmp"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/defaults"
)

type scheduleFlags struct {
	opts collective.Options
	out  outputFlags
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
             {"id": "b", "actors": ["r1", "r2"], "cost": 0.5, "after": ["a"]}]}

A task holds all its actors for its cost, a time in any unit that is 1 if missing.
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
	flags.IntVar(&f.opts.Effort, "effort", defaults.Effort, "from 1 to 9; each level searches up to three times as long")
	f.out.register(cmd, "JSON")
	return cmd
}

func (f *scheduleFlags) validate(*cobra.Command, []string) error {
	if f.opts.Effort == 0 { // which the library reads as the default
		return fmt.Errorf("--effort must be from %d to %d, not 0", defaults.MinEffort, defaults.MaxEffort)
	}
	return cmp.Or(f.opts.Validate(), f.out.validate())
}

func (f *scheduleFlags) run(cmd *cobra.Command, args []string) error {
	if err := f.out.spare(args); err != nil {
		return err
	}
	tasks, err := planfile.ReadTasks(args[0], cmd.InOrStdin())
	if err != nil {
		return err
	}
	plan, err := collective.NewPlan(tasks.List, f.opts)
	if err != nil {
		return tasks.Locate(err)
	}

	return f.out.deliver(cmd, result{
		subject:  describeFiles(args),
		check:    func() error { return collective.Check(tasks.List, f.opts, plan) },
		encode:   func(w io.Writer) error { return planfile.EncodeSchedule(w, tasks, plan) },
		picture:  func() (page.Page, error) { return report.SchedulePage(plan, tasks), nil },
		summary:  report.Schedule(plan, tasks.Tick),
		figures:  tasks.Summary(plan),
		warnings: report.ScheduleWarnings(tasks),
	})
}
