package planfile

import (
	"errors"
	"io"
	"maps"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/jsonfile"
)

var tasksFormat = jsonfile.Format{Example: `{"tasks": [{"id": "a", "actors": ["s0", "r1"], "cost": 34}]}`}

// Tasks is what a task file holds.
type Tasks struct {
	List     []collective.Task
	Ignored  []string // the fields of tasks that mean nothing to the planner, sorted
	Costless int      // how many tasks had no cost

	file     *jsonfile.File
	numbered []bool // by task, whether its id was a number
}

type taskEntry struct {
	ID     taskID                    `json:"id"`
	Actors []jsonfile.Name           `json:"actors"`
	Cost   *int64                    `json:"cost"`
	After  []jsonfile.Name           `json:"after"`
	Others map[string]jsontext.Value `json:",embed"`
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
	for i, entry := range content.Tasks {
		t.List[i] = collective.Task{ID: string(entry.ID.name), Actors: plainNames(entry.Actors), Cost: 1, After: plainNames(entry.After)}
		if entry.Cost != nil {
			t.List[i].Cost = *entry.Cost
		} else {
			t.Costless++
		}
		t.numbered[i] = entry.ID.number
		maps.Copy(ignored, entry.Others)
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
