package planfile

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/checkpoint"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/reshard"
)

const layoutsExample = `{"tensors": [{"name": "w", "dtype": "bf16", "shape": [8, 4], "from": [{"ranks": [0]}], ` +
	`"to": [{"ranks": [1, 2], "start": [4, 0], "size": [4, 4]}]}]}`

type layoutsFile struct {
	Format  string        `json:"format"`
	Version int           `json:"version"`
	Tensors layoutTensors `json:"tensors"`
}

type layoutTensor struct {
	Name  jsonfile.Name `json:"name"`
	Like  jsonfile.Name `json:"like"`
	DType string        `json:"dtype"`
	Shape []int64       `json:"shape"`
	From  layoutShards  `json:"from"`
	To    layoutShards  `json:"to"`
}

type (
	layoutTensors []layoutTensor
	layoutShards  []reshard.Shard
)

// UnmarshalJSONFrom decodes each spelling of a list of shards once, and lets tensors share it.
// Most of a model's file is the same few lists over again.
func (l *layoutTensors) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	known := map[string][]reshard.Shard{}
	once := json.UnmarshalFromFunc(func(dec *jsontext.Decoder, shards *layoutShards) error {
		text, err := dec.ReadValue()
		if *shards = known[string(text)]; err != nil || *shards != nil {
			return err
		}
		err = json.Unmarshal(text, (*[]reshard.Shard)(shards), dec.Options())
		if inside, ok := errors.AsType[*json.SemanticError](err); ok {
			inside.JSONPointer = dec.StackPointer() + inside.JSONPointer
		}
		known[string(text)] = *shards
		return err
	})
	others, _ := json.GetOption(dec.Options(), json.WithUnmarshalers)
	return json.UnmarshalDecode(dec, (*[]layoutTensor)(l), json.WithUnmarshalers(json.JoinUnmarshalers(once, others)))
}

// ReadLayouts reads explicit layouts from a file, or from stdin if the path is "-". Unknown
// fields are refused, because a shard with a misspelled "start" and "size" would be whole.
func ReadLayouts(path string, stdin io.Reader) ([]reshard.Tensor, error) {
	layouts := layoutsFile{Format: "lockstep.layouts", Version: 1}
	file, err := jsonfile.Format{Example: layoutsExample, Strict: true}.Read(path, stdin, &layouts)
	if err != nil {
		return nil, err
	}
	r := layoutsReader{file, map[jsonfile.Name]reshard.Tensor{}}
	switch {
	case layouts.Format != "lockstep.layouts" || layouts.Version != 1:
		return nil, r.refuse(fmt.Sprintf("this is %.40s version %d, not lockstep.layouts version 1", layouts.Format, layouts.Version))
	case len(layouts.Tensors) == 0:
		return nil, r.refuse("there are no tensors", "tensors")
	}
	tensors := make([]reshard.Tensor, len(layouts.Tensors))
	for i, t := range layouts.Tensors {
		read := r.spelledOut
		if t.Like != "" {
			read = r.like
		}
		if tensors[i], err = read(i, t); err != nil {
			return nil, err
		}
		r.earlier[t.Name] = tensors[i]
	}
	return tensors, nil
}

type layoutsReader struct {
	file    *jsonfile.File
	earlier map[jsonfile.Name]reshard.Tensor
}

func (r layoutsReader) refuse(cause string, path ...any) error {
	return hint.With(r.file.At(errors.New(cause), path...), "the file should look like %s", layoutsExample)
}

func (r layoutsReader) like(i int, t layoutTensor) (reshard.Tensor, error) {
	tensor, found := r.earlier[t.Like]
	switch {
	case t.Name == "" || t.DType != "" || t.Shape != nil || t.From != nil || t.To != nil:
		return tensor, r.file.At(errors.New(`a tensor with "like" needs "name", and takes no other field`), "tensors", i)
	case !found:
		return tensor, r.file.At(fmt.Errorf("no earlier tensor is named %.80q", t.Like), "tensors", i, "like")
	}
	tensor.Name = string(t.Name)
	return tensor, nil
}

func (r layoutsReader) spelledOut(i int, t layoutTensor) (tensor reshard.Tensor, err error) {
	if t.Name == "" || t.DType == "" || t.Shape == nil || t.From == nil || t.To == nil {
		return tensor, r.refuse(`a tensor needs "name", "dtype", "shape", "from" and "to"`, "tensors", i)
	}
	dtype, err := checkpoint.ParseDType(t.DType)
	if err != nil {
		return tensor, r.file.At(err, "tensors", i, "dtype")
	}
	tensor = reshard.Tensor{Name: string(t.Name), Shape: t.Shape, ElementSize: dtype.Size}
	if tensor.From, err = r.boxed(t.From, t.Shape, "tensors", i, "from"); err != nil {
		return tensor, err
	}
	tensor.To, err = r.boxed(t.To, t.Shape, "tensors", i, "to")
	return tensor, err
}

// boxed gives the whole shape to the shards that have no box. It changes only a copy, since tensors
// of other shapes may share the list.
func (r layoutsReader) boxed(shards []reshard.Shard, shape []int64, path ...any) ([]reshard.Shard, error) {
	if !slices.ContainsFunc(shards, func(s reshard.Shard) bool { return s.Start == nil || s.Size == nil }) {
		return shards, nil
	}
	shards = slices.Clone(shards)
	for n, s := range shards {
		if (s.Start == nil) != (s.Size == nil) {
			return nil, r.refuse(`a shard needs both "start" and "size", or neither to be whole`, append(path, n)...)
		}
		if s.Start == nil {
			shards[n].Box = reshard.Box{Start: make([]int64, len(shape)), Size: shape}
		}
	}
	return shards, nil
}
