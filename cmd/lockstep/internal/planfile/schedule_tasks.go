package planfile

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"math/big"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
)

var tasksFormat = jsonfile.Format{Example: `{"tasks": [{"id": "a", "actors": ["s0", "r1"], "cost": 34}]}`}

// Tasks is what a task file holds.
type Tasks struct {
	List     []collective.Task // with costs in ticks
	Tick     Tick
	Ignored  []string // the fields of tasks that mean nothing to the planner, sorted
	Costless int      // how many tasks had no cost

	file     *jsonfile.File
	numbered []bool // by task, whether its id was a number
}

type taskEntry struct {
	ID     taskID                    `json:"id"`
	Actors []jsonfile.Name           `json:"actors"`
	Cost   *jsonfile.Number          `json:"cost"`
	After  []jsonfile.Name           `json:"after"`
	Others map[string]jsontext.Value `json:",embed"` //nolint:staticcheck // It knows only the options of encoding/json.
}

type taskID struct {
	name   jsonfile.Name
	number bool
}

func (id *taskID) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	id.number = dec.PeekKind() == '0'
	return id.name.UnmarshalJSONFrom(dec)
}

// ReadTasks reads the task file at path, or stdin if the path is "-".
func ReadTasks(path string, stdin io.Reader) (*Tasks, error) {
	var content struct {
		Tasks []taskEntry `json:"tasks"`
	}
	file, err := tasksFormat.Read(path, stdin, &content)
	if err != nil {
		return nil, err
	}
	if content.Tasks == nil {
		return nil, hint.With(file.At(errors.New(`there is no "tasks" list`)), "the file should look like %s", tasksFormat.Example)
	}
	t := &Tasks{List: make([]collective.Task, len(content.Tasks)), file: file, numbered: make([]bool, len(content.Tasks))}
	ignored := map[string]jsontext.Value{}
	costs := make([]*big.Rat, len(content.Tasks))
	for i, entry := range content.Tasks {
		t.List[i] = collective.Task{ID: string(entry.ID.name), Actors: plainNames(entry.Actors), After: plainNames(entry.After)}
		if costs[i] = (*big.Rat)(entry.Cost); costs[i] == nil {
			costs[i] = big.NewRat(1, 1)
			t.Costless++
		}
		if costs[i].Sign() < 0 { // The planner would refuse it too, but in ticks.
			cost, _ := costs[i].Float64()
			err := hint.With(fmt.Errorf("its cost is negative: %v", cost), "give the time or the bytes that it takes, 0 or more")
			return nil, t.Locate(&collective.TaskError{Index: i, ID: t.List[i].ID, Err: err})
		}
		t.numbered[i] = entry.ID.number
		maps.Copy(ignored, entry.Others)
	}
	t.Tick = tickFor(costs)
	for i, cost := range costs {
		t.List[i].Cost = t.Tick.count(cost).Int64()
	}
	t.Ignored = slices.Sorted(maps.Keys(ignored))
	return t, nil
}

// Locate puts the place in the file before an error about a task.
func (t *Tasks) Locate(err error) error {
	if bad, ok := errors.AsType[*collective.TaskError](err); ok {
		return t.file.At(err, "tasks", bad.Index)
	}
	return err
}

func plainNames(names []jsonfile.Name) []string {
	plain := make([]string, len(names))
	for i, name := range names {
		plain[i] = string(name)
	}
	return plain
}
