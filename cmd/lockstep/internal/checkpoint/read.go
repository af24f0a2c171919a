// Package checkpoint reads the names and shapes of a Hugging Face model's weights, and works out
// which rank has what under the usual kinds of parallelism.
package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/safetensors"
	"github.com/lockstep/lockstep/internal/hint"
)

const modelHint = "give the directory of a Hugging Face model on this machine, or its config.json"

// A Model is what sharding needs to know of a model.
type Model struct {
	Files   []string // that were read
	weights []weight
	config  config // empty if there is none
}

type weight struct {
	name  string
	dtype DType
	shape []int64
}

// Read reads a model's directory, a safetensors file, an index of such files, or a config.json
// alone. It reads no weights.
func Read(path string) (*Model, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, hint.With(pathError(path, err), modelHint)
	}
	configPath, source := filepath.Join(filepath.Dir(path), "config.json"), path
	switch {
	case info.IsDir():
		configPath, source = filepath.Join(path, "config.json"), weightsIn(path)
		if source == "" && !exists(configPath) {
			return nil, hint.With(fmt.Errorf("%s: no model.safetensors, no index of such files and no config.json", path), modelHint)
		}
	case !strings.HasSuffix(path, ".safetensors") && !strings.HasSuffix(path, ".index.json"):
		configPath, source = path, ""
	}

	m := &Model{}
	if exists(configPath) {
		if err := m.readConfig(configPath, source == ""); err != nil {
			return nil, err
		}
	}
	switch {
	case source == "":
		return m, nil
	case strings.HasSuffix(source, ".json"):
		err = m.readIndex(source)
	default:
		err = m.readHeader(source, func(string) bool { return true })
	}
	if err == nil && len(m.weights) == 0 {
		err = hint.With(fmt.Errorf("%s: no tensors", source), modelHint)
	}
	return m, err
}

// weightsIn returns the file that lists a directory's weights, or "".
func weightsIn(directory string) string {
	for _, name := range []string{"model.safetensors", "model.safetensors.index.json"} {
		if path := filepath.Join(directory, name); exists(path) {
			return path
		}
	}
	return ""
}

func (m *Model) readIndex(path string) error {
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	format := jsonfile.Format{Example: `{"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}`}
	file, err := format.Read(path, nil, &index)
	if err != nil {
		return err
	}
	m.Files = append(m.Files, path)
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(index.WeightMap))) {
		if err := m.readHeader(filepath.Join(filepath.Dir(path), shard), func(name string) bool { return index.WeightMap[name] == shard }); err != nil {
			return err
		}
	}
	for _, w := range m.weights {
		delete(index.WeightMap, w.name)
	}
	if len(index.WeightMap) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(index.WeightMap)))
		err := file.At(fmt.Errorf("%s has no tensor %q", index.WeightMap[name], name), "weight_map", name)
		return hint.With(err, "the index and the files are of different saves; save or download the model again")
	}
	return nil
}

func (m *Model) readHeader(path string, wanted func(name string) bool) error {
	file, err := os.Open(path)
	if err != nil {
		return hint.With(pathError(path, err), "download the whole model, or give its config.json to plan from that alone")
	}
	defer file.Close()
	tensors, err := safetensors.ReadHeader(file)
	if err != nil {
		return pathError(path, err)
	}
	m.Files = append(m.Files, path)
	for _, t := range tensors {
		if !wanted(t.Name) {
			continue
		}
		dtype, err := ParseDType(t.DType)
		if err != nil {
			return fmt.Errorf("%s: tensor %q: %w", path, t.Name, err)
		}
		m.weights = append(m.weights, weight{t.Name, dtype, t.Shape})
	}
	return nil
}

// Cast gives a dtype to all weights that are floats of 16 bits or more.
func (m *Model) Cast(dtype DType) {
	for i, w := range m.weights {
		if w.dtype.casts {
			m.weights[i].dtype = dtype
		}
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path) // a broken link exists, so that opening it is the error
	return err == nil
}

func pathError(path string, err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}
