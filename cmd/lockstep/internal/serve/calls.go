package serve

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/units"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/offload"
	"github.com/lockstep/lockstep/pack"
	"github.com/lockstep/lockstep/reshard"
)

// Plans, and the input of the planners that read JSON, are in the formats of docs/formats.md.
var calls = map[string]func(*exchange) error{
	"pack":     func(x *exchange) error { return x.pack(pack.NewPlan) },
	"balance":  func(x *exchange) error { return x.pack(newStep) },
	"schedule": (*exchange).schedule,
	"reshard":  (*exchange).reshard,
	"offload":  (*exchange).offload,
	"size":     (*exchange).size,
}

func (x *exchange) readOptions(options any) error {
	decoder := json.NewDecoder(bytes.NewReader(x.options))
	decoder.DisallowUnknownFields()
	return decoder.Decode(options)
}

// checked reports a plan that its checker has refused.
func checked(err error) error {
	if err != nil {
		return hint.With(err, "this is a bug in Lockstep; please report it with the arguments")
	}
	return nil
}

// pack takes arrays of one int32 a row: the lengths, then if Grouped the groups, then if Sharing
// the shared prefixes.
func (x *exchange) pack(newPlan func([]int32, pack.Options) (*pack.Plan, error)) error {
	var o struct {
		pack.Options
		Grouped, Sharing bool
	}
	if err := x.readOptions(&o); err != nil {
		return err
	}
	lengths, err := readInts(x.input)
	if err != nil {
		return err
	}
	arrays := []*[]int32{&lengths}
	if o.Grouped {
		arrays = append(arrays, &o.Groups)
	}
	if o.Sharing {
		arrays = append(arrays, &o.Shared)
	}
	all := lengths
	for i, array := range arrays {
		*array = all[i*len(all)/len(arrays) : (i+1)*len(all)/len(arrays)]
	}
	plan, err := newPlan(lengths, o.Options)
	if err != nil {
		return err
	}
	o.Accum = plan.Accum // which a single step chooses
	if err := checked(pack.Check(lengths, o.Options, plan)); err != nil {
		return err
	}
	x.summary, x.warnings = plan.Summary, report.PackWarnings(plan.Summary, o.Options)
	x.output.Grow(4 * (len(plan.Samples) + 2*len(plan.Starts) + len(plan.Offsets) + len(plan.Filler) + 1024))
	return planfile.EncodePack(&x.output, plan, o.Options)
}

func newStep(lengths []int32, opts pack.Options) (*pack.Plan, error) {
	plan, err := pack.NewStep(lengths, opts)
	if long, ok := errors.AsType[*pack.TooLongError](err); ok {
		fix := "raise %s, or shorten the samples"
		if slices.Contains(hint.Fix(err), any(hint.Option("DivideGroups"))) {
			fix = "raise %s, set {DivideGroups}, or shorten the samples"
		}
		err = hint.With(err, fix, hint.Option(long.Option))
	}
	return plan, err
}

// readInts reads a little at a time, since binary.Read holds a second copy of what it reads.
func readInts(r *io.LimitedReader) ([]int32, error) {
	const piece, trusted = 1 << 16, 1 << 28 // beyond which memory is taken only as numbers arrive
	ints := make([]int32, 0, min(max(r.N/4, 0), trusted))
	for r.N >= 4 {
		next := make([]int32, min(r.N/4, piece))
		if err := binary.Read(r, binary.NativeEndian, next); err != nil {
			return nil, err
		}
		ints = append(ints, next...)
	}
	return ints, nil
}

func (x *exchange) schedule() error {
	var opts collective.Options
	if err := x.readOptions(&opts); err != nil {
		return err
	}
	tasks, err := planfile.ReadTasks("-", x.input)
	if err != nil {
		return err
	}
	plan, err := collective.NewPlan(tasks.List, opts)
	if err != nil {
		return err
	}
	if err := checked(collective.Check(tasks.List, opts, plan)); err != nil {
		return err
	}
	return planfile.EncodeSchedule(&x.output, tasks, plan)
}

func (x *exchange) reshard() error {
	var opts reshard.Options
	if err := x.readOptions(&opts); err != nil {
		return err
	}
	tensors, err := planfile.ReadLayouts("-", x.input)
	if err != nil {
		return err
	}
	plan, err := reshard.NewStackedPlan(tensors, opts)
	if err != nil {
		return err
	}
	if err := checked(reshard.CheckStacked(tensors, opts, plan)); err != nil {
		return err
	}
	x.stream = func(w io.Writer) error { return planfile.EncodeReshard(w, plan, tensors) }
	return nil
}

// offload answers with the plan, or if Report names its subject, with a page that pictures it.
func (x *exchange) offload() error {
	var o struct {
		offload.Options
		Report string
	}
	o.Prefetch = offload.AutoPrefetch
	if err := x.readOptions(&o); err != nil {
		return err
	}
	opts := o.Options
	trace, err := planfile.ReadTrace("-", x.input)
	if err != nil {
		return err
	}
	plan, err := offload.NewPlan(trace.Trace, opts)
	if err != nil {
		return err
	}
	if err := checked(offload.Check(trace.Trace, opts, plan)); err != nil {
		return err
	}
	if o.Report == "" {
		return planfile.EncodeOffload(&x.output, plan, opts)
	}
	p := report.OffloadPage(plan, trace.Tensors, opts)
	p.Command, p.Subject, p.Facts = "offload", o.Report, report.Offload(plan, opts).Facts()
	return p.Write(&x.output)
}

// size turns a text such as "2GiB" into its number of bytes.
func (x *exchange) size() error {
	text, err := io.ReadAll(x.input)
	if err != nil {
		return err
	}
	var size units.Size
	if err := size.Set(string(text)); err != nil {
		return err
	}
	_, err = fmt.Fprint(&x.output, int64(size))
	return err
}
