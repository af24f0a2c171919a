package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/units"
	"github.com/lockstep/lockstep/offload"
)

type offloadFlags struct {
	opts     offload.Options
	prefetch string
	out      outputFlags
}

func offloadCommand() *cobra.Command {
	f := offloadFlags{opts: offload.Options{Align: 1, Bandwidth: 2e9}}
	cmd := &cobra.Command{
		Use:   "offload TRACE.json --budget SIZE",
		Short: "Plan loads and evictions for weights that do not fit",
		Long: `Plan one iteration of a loop in a fixed arena: what stays resident, what is loaded and
evicted at each step, and where it lies. Without -o, only the summary is printed.

TRACE.json, or - for standard input, has each tensor's bytes and what each step reads:

  {"tensors": {"a": 40, "b": 30, "c": 30}, "steps": [["a"], ["b"], ["c"]]}

For training, the trace may also list for each step the tensors that it "writes", those that it
"overwrites", and its share of the "work". The plan then says which evictions to write back.`,
		Example: `  lockstep offload trace.json --budget 2GiB -o plan.json
  lockstep offload trace.json --budget 500MB --bandwidth 7GB --compute 120ms`,
		Args:    cobra.ExactArgs(1),
		PreRunE: f.validate,
		RunE:    work(f.run),
	}
	flags, o := cmd.Flags(), &f.opts
	flags.SortFlags = false
	flags.Var((*units.Size)(&o.Budget), "budget", "size of the arena: bytes, or such as 2GiB or 500MB (required)")
	flags.StringVar(&f.prefetch, "prefetch", "auto", "`steps` by which a load leads its read: 0 for on demand, auto for the least modelled time")
	flags.StringVar((*string)(&o.Policy), "policy", "best", "what stays resident: best, belady or fifo")
	flags.Var((*units.Size)(&o.Align), "align", "place each tensor at a multiple of this")
	flags.Var((*units.Rate)(&o.Bandwidth), "bandwidth", "how fast tensors are loaded and stored, for the modelled time, such as 7GB/s")
	flags.Lookup("bandwidth").DefValue = "2GB"
	flags.DurationVar(&o.Compute, "compute", 0, "time of an iteration with all weights in memory (default 0.1s for each GB read)")
	f.out.register(cmd, "JSON")
	return cmd
}

func (f *offloadFlags) validate(cmd *cobra.Command, _ []string) error {
	switch {
	case !cmd.Flags().Changed("budget"):
		return errors.New("--budget is required")
	// The library reads a zero as "the default", which nobody who types one means.
	case f.opts.Align == 0:
		return errors.New("--align must be at least 1 byte")
	case f.opts.Bandwidth == 0:
		return errors.New("--bandwidth must be at least 1 byte a second")
	case f.opts.Compute == 0 && cmd.Flags().Changed("compute"):
		return errors.New("--compute must be more than 0")
	}
	f.opts.Prefetch = offload.AutoPrefetch
	if f.prefetch != "auto" {
		steps, err := strconv.Atoi(f.prefetch)
		if err != nil || steps < 0 {
			return fmt.Errorf("--prefetch must be auto or a number of steps, not %q", f.prefetch)
		}
		f.opts.Prefetch = steps
	}
	return cmp.Or(f.opts.Validate(), f.out.validate())
}

func (f *offloadFlags) run(cmd *cobra.Command, args []string) error {
	trace, err := planfile.ReadTrace(args[0], cmd.InOrStdin())
	if err != nil {
		return err
	}
	if err := f.out.spare(args); err != nil {
		return err
	}
	plan, err := offload.NewPlan(trace.Trace, f.opts)
	if err != nil {
		return trace.Locate(err)
	}

	return f.out.deliver(cmd, result{
		subject: describeFiles(args),
		check:   func() error { return offload.Check(trace.Trace, f.opts, plan) },
		encode:  func(w io.Writer) error { return planfile.EncodeOffload(w, plan, f.opts) },
		picture: func() (page.Page, error) { return report.OffloadPage(plan, trace.Tensors, f.opts), nil },
		summary: report.Offload(plan, f.opts),
		figures: plan.Summary,
	})
}
