package serve

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/units"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/offload"
	"github.com/lockstep/lockstep/reshard"
)

// The calls about packing are in pack.go, and those about memory in memory.go.
// The others take and give the formats of docs/formats.md.
var calls = map[string]func(*exchange) error{
	"limits":   packCall((*exchange).limits),
	"kept":     packCall((*exchange).keptLengths),
	"common":   packCall((*exchange).commonPays),
	"sharing":  packCall((*exchange).worthSharing),
	"costs":    packCall((*exchange).costs),
	"epoch":    packCall((*exchange).epoch),
	"step":     packCall((*exchange).step),
	"window":   packCall((*exchange).window),
	"schedule": (*exchange).schedule,
	"reshard":  (*exchange).reshard,
	"offload":  (*exchange).offload,
	"size":     (*exchange).size,

	"batch_sizes": (*exchange).batchSizes,
	"recompute":   (*exchange).recompute,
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
