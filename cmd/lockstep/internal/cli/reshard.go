package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/checkpoint"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/units"
	"github.com/lockstep/lockstep/internal/defaults"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/reshard"
)

var oneOfSeveral = regexp.MustCompile(`-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$`)

type reshardFlags struct {
	from, to  checkpoint.Mesh
	colocated bool
	dtype     *checkpoint.DType
	layouts   string
	opts      reshard.Options
	out       outputFlags

	warnings []string // about what was read
}

func reshardCommand() *cobra.Command {
	f := reshardFlags{opts: reshard.Options{BucketSize: defaults.BucketSize, Bandwidth: defaults.Bandwidth}}
	cmd := &cobra.Command{
		Use:   "reshard MODEL --from MESH --to MESH",
		Short: "Plan how weights move from one sharding to another",
		Long: `Plan which bytes go where when a trainer hands its weights to an inference engine, and
how long that takes. Without -o, only the summary is printed.

MODEL is the directory of a Hugging Face checkpoint, of which only the headers are read, or the
config.json of a Llama-family model. A MESH gives any of fsdp, tp, pp, ep and replicas, and has
their product of ranks. In place of all three, --layouts gives each tensor's shards:

  {"tensors": [{"name": "w", "dtype": "bf16", "shape": [8, 4], "from": [{"ranks": [0]}],
                "to": [{"ranks": [1, 2], "start": [4, 0], "size": [4, 4]}]}]}`,
		Example: `  lockstep reshard Llama-3.1-70B/config.json --from fsdp=64 --to tp=8,replicas=16
  lockstep reshard --layouts layouts.json -o plan.json`,
		Args:    cobra.MaximumNArgs(1),
		PreRunE: f.validate,
		RunE:    work(f.run),
	}
	flags, o := cmd.Flags(), &f.opts
	flags.SortFlags = false
	flags.Func("from", "the senders' `mesh`, such as fsdp=8,tp=4", func(text string) (err error) {
		f.from, err = checkpoint.ParseMesh(text)
		return err
	})
	flags.Func("to", "the receivers' `mesh`, such as tp=8,replicas=16", func(text string) (err error) {
		f.to, err = checkpoint.ParseMesh(text)
		return err
	})
	flags.BoolVar(&f.colocated, "colocated", false, "put both meshes on the same ranks (default receivers after senders)")
	flags.Func("dtype", "send floating-point weights as this `type`, such as bf16 (default the model's)", func(text string) error {
		dtype, err := checkpoint.ParseDType(text)
		f.dtype = &dtype
		return err
	})
	flags.StringVar(&f.layouts, "layouts", "", "read explicit layouts from this JSON `file`, or - for standard input")
	flags.Var((*units.Size)(&o.BucketSize), "bucket-size", "most bytes in one transfer; a rank stages two at a time")
	flags.Var((*units.Rate)(&o.Bandwidth), "bandwidth", "how fast a rank sends, and receives, such as 50GB/s or 400Gbps")
	flags.DurationVar(&o.Latency, "latency", defaults.Latency, "time that each transfer takes on top")
	f.out.register(cmd, "JSON")
	flags.Lookup("bucket-size").DefValue, flags.Lookup("bandwidth").DefValue = "64MiB", "25GB/s"
	return cmd
}

func (f *reshardFlags) validate(cmd *cobra.Command, args []string) error {
	given := cmd.Flags().Changed
	switch {
	case f.layouts != "" && (len(args) > 0 || given("from") || given("to") || given("colocated") || given("dtype")):
		return errors.New("--layouts says where everything is, and goes without MODEL, --from, --to, --colocated and --dtype")
	case f.layouts == "" && (len(args) == 0 || !given("from") || !given("to")):
		return hint.With(errors.New("give MODEL with --from and --to, or else --layouts"),
			"for example, lockstep reshard config.json --from fsdp=64 --to tp=8,replicas=16")
	// The library reads a zero as "the default", which nobody who types one means.
	case f.opts.BucketSize == 0 || f.opts.Bandwidth == 0 || f.opts.Latency == 0:
		return errors.New("--bucket-size, --bandwidth and --latency must be more than 0")
	}
	return cmp.Or(f.opts.Validate(), f.out.validate())
}

func (f *reshardFlags) run(cmd *cobra.Command, args []string) error {
	tensors, inputs, err := f.read(cmd, args)
	if err != nil {
		return err
	}
	if err := f.out.spare(inputs); err != nil {
		return err
	}
	plan, err := reshard.NewStackedPlan(tensors, f.opts)
	if err != nil {
		return fmt.Errorf("%s: %w", describeFiles(inputs[:1]), err)
	}

	return f.out.deliver(cmd, result{
		subject:  describeFiles(inputs[:1]),
		check:    func() error { return reshard.CheckStacked(tensors, f.opts, plan) },
		encode:   func(w io.Writer) error { return planfile.EncodeReshard(w, plan, tensors) },
		picture:  func() (page.Page, error) { return report.ReshardPage(&plan.Plan), nil },
		summary:  report.Reshard(&plan.Plan, f.opts),
		figures:  plan.Summary,
		warnings: f.warnings,
	})
}

// read returns the tensors, and the paths that they came from with the user's own first.
func (f *reshardFlags) read(cmd *cobra.Command, args []string) ([]reshard.Tensor, []string, error) {
	if f.layouts != "" {
		tensors, err := planfile.ReadLayouts(f.layouts, cmd.InOrStdin())
		return tensors, []string{f.layouts}, err
	}
	model, err := checkpoint.Read(args[0])
	if err != nil {
		return nil, nil, err
	}
	if oneOfSeveral.MatchString(args[0]) {
		f.warnings = append(f.warnings, args[0]+" has only some of the model's weights; give its directory to plan for all")
	}
	if f.dtype != nil {
		model.Cast(*f.dtype)
	}
	firstReceiver := f.from.Size()
	if f.colocated {
		firstReceiver = 0
	}
	tensors, unsplit, err := model.Tensors(f.from, f.to, firstReceiver)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", args[0], err)
	}
	if len(unsplit) > 0 {
		f.warnings = append(f.warnings, fmt.Sprintf("tp has no rule for %d of the matrices, such as %s, and gives each rank the whole of them", len(unsplit), unsplit[0]))
	}
	return tensors, append(args, model.Files...), nil
}
