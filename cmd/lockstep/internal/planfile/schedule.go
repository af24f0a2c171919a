package planfile

import (
	"encoding/json"
	"io"

	"github.com/lockstep/lockstep/collective"
)

// A ScheduleSummary is a [collective.Summary] with its times in the unit of the file's costs.
type ScheduleSummary struct {
	Tasks          int         `json:"tasks"`
	Actors         int         `json:"actors"`
	Waves          int         `json:"waves"`
	Makespan       json.Number `json:"makespan"`
	LowerBound     json.Number `json:"lower_bound"`
	Baseline       json.Number `json:"baseline"`
	Bottleneck     string      `json:"bottleneck"`
	BottleneckLoad json.Number `json:"bottleneck_load"`
}

// Summary returns the figures of a plan for the tasks.
func (t *Tasks) Summary(plan *collective.Plan) ScheduleSummary {
	s, time := plan.Summary, t.Tick.Time
	return ScheduleSummary{s.Tasks, s.Actors, s.Waves, time(s.Makespan), time(s.LowerBound), time(s.Baseline), s.Bottleneck, time(s.BottleneckLoad)}
}

// EncodeSchedule writes a plan for the tasks in the format that docs/formats.md describes.
func EncodeSchedule(w io.Writer, tasks *Tasks, plan *collective.Plan) error {
	file := struct {
		Format  string          `json:"format"`
		Version int             `json:"version"`
		Summary ScheduleSummary `json:"summary"`
		Order   []any           `json:"order"`
		Starts  []json.Number   `json:"starts"`
		Waves   [][]any         `json:"waves,omitzero"`
	}{"lockstep.schedule", 1, tasks.Summary(plan), tasks.ids(plan.Order), make([]json.Number, len(plan.Order)), nil}
	for i, t := range plan.Order {
		file.Starts[i] = tasks.Tick.Time(plan.Starts[t])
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
