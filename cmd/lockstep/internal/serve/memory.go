package serve

import "github.com/lockstep/lockstep/cmd/lockstep/internal/memory"

// batchSizes answers with the sizes of the batches that fit in a budget of memory.
func (x *exchange) batchSizes() error {
	var o struct {
		memory.Profile
		memory.Options
	}
	if err := x.readOptions(&o); err != nil {
		return err
	}
	plan, err := memory.NewPlan(o.Profile, o.Options)
	if err != nil {
		return err
	}
	x.result = plan
	return checked(memory.Check(o.Profile, o.Options, plan))
}

// recompute answers with the number of layers that one batch must recompute.
func (x *exchange) recompute() (err error) {
	var o struct {
		memory.Profile
		Batch  memory.Batch
		Budget int64
	}
	if err := x.readOptions(&o); err != nil {
		return err
	}
	x.result, err = memory.Choose(o.Profile, o.Batch, o.Budget)
	return err
}
