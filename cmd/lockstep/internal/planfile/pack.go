package planfile

import (
	"cmp"
	"encoding/json"
	"io"
	"strconv"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/safetensors"
	"github.com/lockstep/lockstep/pack"
)

// EncodePack writes a batch plan in the format that docs/formats.md describes.
func EncodePack(w io.Writer, plan *pack.Plan, opts pack.Options) error {
	summary, err := json.Marshal(plan.Summary)
	if err != nil {
		return err
	}
	metadata := map[string]string{
		"format":     "lockstep.pack",
		"version":    "1",
		"ranks":      strconv.Itoa(plan.Ranks),
		"accum":      strconv.Itoa(plan.Accum),
		"max_tokens": strconv.Itoa(opts.MaxTokens),
		"align":      strconv.Itoa(cmp.Or(opts.Align, 1)),
		"summary":    string(summary),
	}
	if opts.MaxLength > 0 {
		metadata["max_length"] = strconv.Itoa(opts.MaxLength)
	}
	if opts.Layout == pack.LayoutPadded {
		metadata["layout"] = string(opts.Layout)
	}
	if opts.ContextParallel {
		metadata["context_parallel"] = "true"
	}
	vectors := []safetensors.Vector{
		safetensors.NewVector("samples", plan.Samples),
		safetensors.NewVector("offsets", plan.Offsets),
		safetensors.NewVector("filler", plan.Filler),
	}
	if plan.Starts != nil {
		vectors = append(vectors, safetensors.NewVector("starts", plan.Starts))
	}
	if opts.Shared != nil || opts.ContextParallel {
		stops := make([]int32, len(plan.Starts))
		for i, start := range plan.Starts {
			stops[i] = start + plan.Lengths[i]
		}
		vectors = append(vectors, safetensors.NewVector("stops", stops))
	}
	return safetensors.Write(w, metadata, vectors...)
}
