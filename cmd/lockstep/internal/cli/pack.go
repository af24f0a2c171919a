package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths"
	"github.com/lockstep/lockstep/pack"
)

type packFlags struct {
	data       dataFlags
	opts       pack.Options
	batchSize  int
	cost       map[string]int64
	groupsFile string
	out        outputFlags
}

func packCommand() *cobra.Command {
	var f packFlags
	cmd := &cobra.Command{
		Use:   "pack DATA... (--batch-size B | --ranks N --max-tokens C)",
		Short: "Count the tokens that packing saves, or plan an epoch of packed, balanced batches",
		Long: `With --batch-size, count what lockstep.PackedSFTTrainer would save in one epoch of a recipe's
own steps: the tokens of its padded batches, the real tokens, and the tokens that are computed once
shared prefixes and the tokens after each sample's last label are left out. For a large dataset,
the computed tokens are estimated from a random sample of steps. These are counts, not times.

Otherwise, plan an epoch for all ranks at once: every sample once, in the fewest steps found, with
each step's cost balanced across ranks. Without -o, only the summary is printed.

DATA is anything that 'lockstep lengths' reads, or - for standard input.`,
		Example: `  lockstep pack train.jsonl --batch-size 8 --accum 4 --ranks 2
  lockstep pack train.jsonl --ranks 8 --max-tokens 16384 -o plan.safetensors
  seq 1 2000 | lockstep pack - --ranks 4 --max-tokens 4096`,
		Args:    cobra.MinimumNArgs(1),
		PreRunE: f.validate,
		RunE:    work(f.run),
	}
	flags, o := cmd.Flags(), &f.opts
	flags.SortFlags = false
	flags.IntVar(&f.batchSize, "batch-size", 0, "count the tokens of a recipe with so many samples in each rank's batch, and make no plan")
	flags.IntVar(&o.Ranks, "ranks", 0, "number of data-parallel ranks (required; with --batch-size, default 1)")
	flags.IntVar(&o.MaxTokens, "max-tokens", 0, "budget of one batch (required; with --batch-size, default no limit)")
	flags.IntVar(&o.Accum, "accum", 1, "batches that each rank accumulates in a step")
	flags.StringVar((*string)(&o.Layout), "layout", "packed", "packed, or padded for models that need a row for each sample")
	flags.IntVar(&o.MaxLength, "max-length", 0, "most tokens in a sample (default what fits the budget)")
	flags.StringVar((*string)(&o.TooLong), "too-long", "error", "what to do with a longer sample: error, truncate, drop or split; --batch-size truncates unless told otherwise")
	flags.StringVar((*string)(&o.Order), "order", "shuffled", "shuffled, or given to make each step a consecutive run of the input")
	flags.Uint64Var(&o.Seed, "seed", 0, "seed of the shuffle")
	flags.Uint64Var(&o.Epoch, "epoch", 0, "epoch to plan")
	flags.BoolVar(&o.DropLast, "drop-last", false, "leave out what does not fill a whole step")
	flags.BoolVar(&o.ContextParallel, "context-parallel", false, "spread samples over several ranks where they do not fit one, or would keep the others waiting")
	flags.StringVar((*string)(&o.Attention), "attention", "quadratic", "cost of a sample of length l: quadratic (6*hidden*l + l*l) or linear (l)")
	flags.IntVar(&o.HiddenSize, "hidden-size", 4096, "the model's hidden size")
	flags.StringToInt64Var(&f.cost, "cost", nil, "cost of a sample by its `terms`, such as token=24576,square=1; the others are sample, windowed, window and fetch")
	flags.Lookup("cost").DefValue = "" // or the help would show "[]"
	flags.IntVar(&o.Align, "align", 1, "pad each sample to a multiple of this")
	flags.IntVar(&o.MaxSamples, "max-samples", 0, "most samples in a batch (default no limit)")
	flags.IntVar(&o.GroupSize, "group-size", 0, "keep each so many consecutive samples in one batch")
	flags.StringVar(&f.data.GroupColumn, "group-column", "", "keep samples with equal values in this column in one batch")
	flags.StringVar(&f.groupsFile, "groups", "", "keep samples with equal numbers in this `file`, one a sample, in one batch")
	f.data.register(cmd)
	f.out.register(cmd, "safetensors")
	return cmd
}

func (f *packFlags) validate(cmd *cobra.Command, _ []string) error {
	for _, name := range []string{"ranks", "max-tokens"} {
		if !cmd.Flags().Changed(name) && !cmd.Flags().Changed("batch-size") {
			return hint.With(fmt.Errorf("--%s is required", name),
				"give --ranks and --max-tokens to plan an epoch, or --batch-size to count what a recipe would save")
		}
	}
	// The library reads a zero as "the default", which nobody who types one means.
	for _, name := range []string{"batch-size", "accum", "max-length", "hidden-size", "align", "max-samples", "group-size"} {
		if n, _ := cmd.Flags().GetInt(name); n < 1 && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s must be at least 1, not %d", name, n)
		}
	}
	if cmd.Flags().Changed("cost") {
		if err := f.setCost(cmd); err != nil {
			return err
		}
	}
	if f.batchSize > 0 {
		return f.validateEstimate(cmd)
	}
	opts := f.opts
	if f.groupsFile != "" || f.data.GroupColumn != "" {
		if f.groupsFile != "" && f.data.GroupColumn != "" || opts.GroupSize > 0 {
			return errors.New("give only one of --group-size, --group-column and --groups")
		}
		opts.Groups = []int32{} // not read yet, but they rule out some other options
	}
	return cmp.Or(opts.Validate(), f.out.validate())
}

// setCost puts the terms of --cost in place of the default cost.
func (f *packFlags) setCost(cmd *cobra.Command) error {
	o := &f.opts
	terms := map[string]*int64{
		"sample": &o.Cost.Sample, "token": &o.Cost.Token, "square": &o.Cost.Square, "windowed": &o.Cost.Windowed, "window": &o.Cost.Window,
		"fetch": &o.Cost.Fetch,
	}
	for _, name := range slices.Sorted(maps.Keys(f.cost)) {
		if terms[name] == nil {
			return hint.With(fmt.Errorf("--cost has no term %q", name), "its terms are sample, token, square, windowed, window and fetch")
		}
		*terms[name] = f.cost[name]
	}
	if o.Cost == (pack.Cost{}) { // which the library would read as the default
		return hint.With(errors.New("under this --cost a sample costs nothing"), "set sample, token, square or windowed")
	}
	if !cmd.Flags().Changed("attention") && !cmd.Flags().Changed("hidden-size") {
		o.Attention, o.HiddenSize = "", 0
	}
	return nil
}

func (f *packFlags) run(cmd *cobra.Command, args []string) error {
	if f.batchSize > 0 {
		return f.runEstimate(cmd, args)
	}
	table, err := f.read(cmd, args)
	if err != nil {
		return err
	}
	f.opts.Groups = table.Groups
	plan, err := pack.NewPlan(table.Lengths, f.opts)
	if err != nil {
		return locate(err, table, describeFiles(args))
	}
	return f.out.deliver(cmd, result{
		subject:  describeFiles(args),
		check:    func() error { return pack.Check(table.Lengths, f.opts, plan) },
		encode:   func(w io.Writer) error { return planfile.EncodePack(w, plan, f.opts) },
		picture:  func() (page.Page, error) { return report.PackPage(plan, table.Lengths, f.opts) },
		summary:  report.Pack(plan, f.opts),
		figures:  plan.Summary,
		warnings: wordWarnings(report.PackWarnings(plan.Summary, f.opts)),
	})
}

func wordWarnings(warnings []report.Warning) (worded []string) {
	for _, warning := range warnings {
		worded = append(worded, warning.Text.Word(asFlag))
	}
	return worded
}

// locate begins an error with the place in the files of the row that it is about, or else with
// their name.
func locate(err error, table *lengths.Table, files string) error {
	text := slices.Clone(hint.Message(err))
	for i, part := range text {
		if row, ok := part.(hint.Row); ok {
			text[i] = table.Locate(int(row))
			fix := hint.Fix(err)
			if strings.Contains(table.Locate(int(row)), ".npy") { // which has no column names to tell by
				fix = hint.Textf("check that the array holds lengths and not token ids; if so, %s", fix)
			}
			return hint.With(hint.Errorf("%s", text), "%s", fix)
		}
	}
	return fmt.Errorf("%s: %w", files, err)
}

// read returns the lengths with their groups, once it knows that no output names one of their files.
func (f *packFlags) read(cmd *cobra.Command, args []string) (*lengths.Table, error) {
	table, err := f.data.read(cmd, args)
	if err != nil {
		return nil, err
	}
	if f.groupsFile != "" {
		labels, err := new(dataFlags).read(cmd, []string{f.groupsFile})
		if err != nil {
			return nil, err
		}
		table.Groups, table.Files = labels.Lengths, append(table.Files, labels.Files...)
	}
	return table, f.out.spare(slices.Concat(args, table.Files))
}

func describeFiles(args []string) string {
	switch {
	case len(args) > 1:
		return fmt.Sprintf("%s and %d more", args[0], len(args)-1)
	case args[0] == "-":
		return "standard input"
	}
	return args[0]
}
