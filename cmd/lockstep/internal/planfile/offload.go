package planfile

import (
	"cmp"
	"encoding/json"
	"io"

	"github.com/lockstep/lockstep/offload"
)

type offloadPlan struct {
	Format   string          `json:"format"`
	Version  int             `json:"version"`
	Budget   int64           `json:"budget"`
	Align    int64           `json:"align"`
	Prefetch int             `json:"prefetch"`
	Resident []string        `json:"resident"`
	Offsets  []int64         `json:"offsets"`
	Steps    []offloadStep   `json:"steps"`
	Chunks   [][]string      `json:"chunks"`
	Summary  offload.Summary `json:"summary"`
}

type offloadStep struct {
	Evict   []string `json:"evict"`
	Load    []string `json:"load"`
	Offsets []int64  `json:"offsets"`
	Due     []int    `json:"due"`
	Store   []string `json:"store,omitzero"`
	Blank   []string `json:"blank,omitzero"`
}

// EncodeOffload writes an offload plan in the format that docs/formats.md describes.
// No list is null. Only the plan of a trace with writes has version 2, so that a reader of
// version 1 refuses exactly the plans whose stores it would skip.
func EncodeOffload(w io.Writer, plan *offload.Plan, opts offload.Options) error {
	file := offloadPlan{
		Format: "lockstep.offload", Version: 1,
		Budget: opts.Budget, Align: cmp.Or(opts.Align, 1), Prefetch: plan.Summary.Prefetch,
		Resident: []string{}, Offsets: []int64{}, Steps: make([]offloadStep, len(plan.Steps)),
		Chunks: append([][]string{}, plan.Chunks...), Summary: plan.Summary,
	}
	if plan.Summary.Writes {
		file.Version = 2
	}
	for _, place := range plan.Resident {
		file.Resident, file.Offsets = append(file.Resident, place.Tensor), append(file.Offsets, place.Offset)
	}
	for i, step := range plan.Steps {
		s := offloadStep{Evict: append([]string{}, step.Evict...), Load: []string{}, Offsets: []int64{}, Due: []int{}}
		if plan.Summary.Writes {
			s.Store, s.Blank = append([]string{}, step.Store...), append([]string{}, step.Blank...)
		}
		for _, load := range step.Load {
			s.Load, s.Offsets, s.Due = append(s.Load, load.Tensor), append(s.Offsets, load.Offset), append(s.Due, load.Due)
		}
		file.Steps[i] = s
	}
	return json.NewEncoder(w).Encode(file)
}
