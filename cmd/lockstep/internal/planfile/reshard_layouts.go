package planfile

import (
	"errors"
	"fmt"
	"io"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/checkpoint"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/reshard"
)

const layoutsExample = `{"tensors": [{"name": "w", "dtype": "bf16", "shape": [8, 4], "from": [{"ranks": [0]}], ` +
	`"to": [{"ranks": [1, 2], "start": [4, 0], "size": [4, 4]}]}]}`

type layoutsFile struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Tensors []struct {
		Name  jsonfile.Name `json:"name"`
		DType string        `json:"dtype"`
		Shape []int64       `json:"shape"`
		From  []layoutShard `json:"from"`
		To    []layoutShard `json:"to"`
	} `json:"tensors"`
}

type layoutShard struct {
	Ranks []int   `json:"ranks"`
	Start []int64 `json:"start"`
	Size  []int64 `json:"size"`
}

// ReadLayouts reads explicit layouts from a file, or from stdin if the path is "-". Unknown
// fields are refused, because a shard with a misspelled "start" and "size" would be whole.
func ReadLayouts(path string, stdin io.Reader) ([]reshard.Tensor, error) {
	layouts := layoutsFile{Format: "lockstep.layouts", Version: 1}
	file, err := jsonfile.Format{Example: layoutsExample, Strict: true}.Read(path, stdin, &layouts)
	if err != nil {
		return nil, err
	}
	refuse := func(cause string, path ...any) error {
		return hint.With(file.At(errors.New(cause), path...), "the file should look like %s", layoutsExample)
	}
	switch {
	case layouts.Format != "lockstep.layouts" || layouts.Version != 1:
		return nil, refuse(fmt.Sprintf("this is %.40s version %d, not lockstep.layouts version 1", layouts.Format, layouts.Version))
	case len(layouts.Tensors) == 0:
		return nil, refuse("there are no tensors", "tensors")
	}
	tensors := make([]reshard.Tensor, len(layouts.Tensors))
	for i, t := range layouts.Tensors {
		if t.Name == "" || t.DType == "" || t.Shape == nil || t.From == nil || t.To == nil {
			return nil, refuse(`a tensor needs "name", "dtype", "shape", "from" and "to"`, "tensors", i)
		}
		dtype, err := checkpoint.ParseDType(t.DType)
		if err != nil {
			return nil, file.At(err, "tensors", i, "dtype")
		}
		tensors[i] = reshard.Tensor{Name: string(t.Name), Shape: t.Shape, ElementSize: dtype.Size}
		for n, s := range append(t.From, t.To...) {
			side, list := "from", &tensors[i].From
			if n >= len(t.From) {
				side, list = "to", &tensors[i].To
			}
			if (s.Start == nil) != (s.Size == nil) {
				return nil, refuse(`a shard needs both "start" and "size", or neither to be whole`, "tensors", i, side, len(*list))
			}
			if s.Start == nil {
				s.Start, s.Size = make([]int64, len(t.Shape)), t.Shape
			}
			*list = append(*list, reshard.Shard{Box: reshard.Box{Start: s.Start, Size: s.Size}, Ranks: s.Ranks})
		}
	}
	return tensors, nil
}
