package planfile

import (
	"encoding/json"
	"io"

	"github.com/lockstep/lockstep/collective"
)

// EncodeSchedule writes a plan for the tasks in the format that docs/formats.md describes.
func EncodeSchedule(w io.Writer, tasks *Tasks, plan *collective.Plan) error {
	file := struct {
		Format  string             `json:"format"`
		Version int                `json:"version"`
		Summary collective.Summary `json:"summary"`
		Order   []any              `json:"order"`
		Starts  []int64            `json:"starts"`
		Waves   [][]any            `json:"waves,omitzero"`
	}{"lockstep.schedule", 1, plan.Summary, tasks.ids(plan.Order), make([]int64, len(plan.Order)), nil}
	for i, t := range plan.Order {
		file.Starts[i] = plan.Starts[t]
	}
	if plan.Waves != nil {
		file.Waves = make([][]any, len(plan.Waves))
		for i, wave := range plan.Waves {
			file.Waves[i] = tasks.ids(wave)
		}
	}
	return json.NewEncoder(w).Encode(file)
}

// ids spells the ids of some tasks as their file did.
func (t *Tasks) ids(indices []int) []any {
	ids := make([]any, len(indices))
	for i, index := range indices {
		if ids[i] = t.List[index].ID; t.numbered[index] {
			ids[i] = json.Number(t.List[index].ID)
		}
	}
	return ids
}
