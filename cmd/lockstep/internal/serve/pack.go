package serve

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/safetensors"
	"github.com/lockstep/lockstep/pack"
)

// A packRequest is what all calls about packing take. The input is arrays of one int32 a row: the
// lengths, and then each of the arrays that a flag announces, in the order of the flags. Images
// are two arrays: their starts, and their tokens.
type packRequest struct {
	pack.Options
	HasGroups, HasShared, HasPrefixes, HasCommon, HasImages, HasBytes bool

	Stream  pack.Stream
	lengths []int32
}

// packCall turns a function of a packRequest into a call.
func packCall(call func(*exchange, *packRequest) error) func(*exchange) error {
	return func(x *exchange) error {
		var r packRequest
		if err := x.readOptions(&r); err != nil {
			return err
		}
		all, err := readInts(x.input)
		if err != nil {
			return err
		}
		var imageStarts, imageTokens []int32
		arrays := []*[]int32{&r.lengths}
		for i, array := range []*[]int32{&r.Groups, &r.Shared, &r.Prefixes, &r.Common, &imageStarts, &imageTokens, &r.Stream.Bytes} {
			if []bool{r.HasGroups, r.HasShared, r.HasPrefixes, r.HasCommon, r.HasImages, r.HasImages, r.HasBytes}[i] {
				arrays = append(arrays, array)
			}
		}
		for i, array := range arrays {
			*array = all[i*len(all)/len(arrays) : (i+1)*len(all)/len(arrays)]
		}
		for row := range min(len(imageStarts), len(imageTokens)) {
			r.Images = append(r.Images, pack.Images{Start: imageStarts[row], Tokens: imageTokens[row]})
		}
		return call(x, &r)
	}
}

// limits validates the options, and answers with what follows from them alone.
func (x *exchange) limits(r *packRequest) error {
	cost, err := r.SampleCost()
	x.result = map[string]any{"limit": r.Limit(), "cost": cost}
	return err
}

// keptLengths answers with an int32 for each row.
func (x *exchange) keptLengths(r *packRequest) error {
	kept, err := pack.KeptLengths(r.lengths, r.Options)
	if err != nil {
		return err
	}
	return binary.Write(&x.output, binary.NativeEndian, kept)
}

// worthSharing answers with an int32 for each row of one batch.
func (x *exchange) worthSharing(r *packRequest) error {
	starts, err := pack.WorthSharing(r.lengths, r.Options)
	if err != nil {
		return err
	}
	return binary.Write(&x.output, binary.NativeEndian, starts)
}

// commonPays answers whether a plan would count the rows' common prefix once in each batch.
func (x *exchange) commonPays(r *packRequest) (err error) {
	x.result, err = pack.CommonPays(r.lengths, r.Options)
	return err
}

// costs answers with an int64 for each length.
func (x *exchange) costs(r *packRequest) error {
	costs, err := r.Cost.OfLengths(r.lengths)
	if err != nil {
		return err
	}
	return binary.Write(&x.output, binary.NativeEndian, costs)
}

func (x *exchange) epoch(r *packRequest) error {
	plan, err := pack.NewPlan(r.lengths, r.Options)
	if err != nil {
		return err
	}
	return x.writePlan(r.lengths, r.Options, plan, map[string]any{})
}

func (x *exchange) step(r *packRequest) error {
	plan, err := pack.NewStep(r.lengths, r.Options)
	if err != nil {
		return err
	}
	r.Accum = plan.Accum // which a single step chooses
	return x.writePlan(r.lengths, r.Options, plan, map[string]any{})
}

// window answers with the size of a stream's next window, and with its plan if it has one.
func (x *exchange) window(r *packRequest) error {
	w, err := pack.NewWindow(r.lengths, r.Options, r.Stream)
	result := map[string]any{"rows": w.Rows, "drop_last": w.Options.DropLast, "load": w.Load, "lacking": w.Lacking, "step": w.Step}
	if x.result = result; err != nil || w.Plan == nil {
		return err
	}
	return x.writePlan(r.lengths[:w.Rows], w.Options, w.Plan, result)
}

// writePlan checks a plan, and answers with tensors from which a loader can read its batches
// without knowing any rule of the planner's. Python's class Plan describes the tensors.
func (x *exchange) writePlan(lengths []int32, opts pack.Options, plan *pack.Plan, result map[string]any) error {
	if err := checked(pack.Check(lengths, opts, plan)); err != nil {
		return err
	}
	tokens, costs := plan.Loads(opts)
	result["summary"], result["accum"], result["fullest_batch"] = plan.Summary, plan.Accum, slices.Max(tokens)
	x.result, x.warnings = result, report.PackWarnings(plan.Summary, opts)

	vectors := []safetensors.Vector{
		safetensors.NewVector("costs", costs),
		safetensors.NewVector("tokens", tokens),
		safetensors.NewVector("rows", plan.Samples),
		safetensors.NewVector("offsets", plan.Offsets),
		safetensors.NewVector("filler", plan.Filler),
	}
	// Most plans hold whole rows, and are half as large without these.
	if plan.Starts != nil || plan.Summary.TooLongSamples > 0 && opts.TooLong == pack.TooLongTruncate {
		vectors = append(vectors, safetensors.NewVector("sizes", plan.Lengths))
	}
	if plan.Starts != nil {
		vectors = append(vectors, safetensors.NewVector("starts", plan.Starts))
	}
	if plan.Starts != nil && opts.TooLong == pack.TooLongSplit {
		origins := make([]int32, len(plan.Starts))
		for i, start := range plan.Starts {
			origins[i] = opts.Origin(start)
		}
		vectors = append(vectors, safetensors.NewVector("origins", origins))
	}
	x.stream = func(w io.Writer) error { return safetensors.Write(w, map[string]string{}, vectors...) }
	return nil
}

// tooLong is what an answer says of a [pack.TooLongError], beside its text.
type tooLong struct {
	Tokens  int64  `json:"tokens"`
	Limit   int    `json:"limit"`
	Option  string `json:"option"`
	IsGroup bool   `json:"is_group"`
}

func describeTooLong(err error) *tooLong {
	long, ok := errors.AsType[*pack.TooLongError](err)
	if !ok {
		return nil
	}
	return &tooLong{long.Tokens, long.Limit, long.Option, long.Group}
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
