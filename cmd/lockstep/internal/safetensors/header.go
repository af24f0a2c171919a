package safetensors

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// maxHeader is the format's own limit.
const maxHeader = 100_000_000

// A Tensor is an entry of a header.
type Tensor struct {
	Name  string  `json:"-"`
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"`
}

// ReadHeader lists a file's tensors by name. It reads nothing past the header.
func ReadHeader(r io.Reader) ([]Tensor, error) {
	header, err := headerBytes(r)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, hint.With(errors.New("the file ends inside its header"), "download or copy it again")
	} else if err != nil {
		return nil, err
	}
	var entries map[string]json.RawMessage
	if err := json.Unmarshal(header, &entries); err != nil {
		return nil, hint.With(fmt.Errorf("the header is not a JSON object: %w", err), "download or copy the file again")
	}
	delete(entries, "__metadata__")
	var tensors []Tensor
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		t := Tensor{Name: name}
		if json.Unmarshal(entries[name], &t) != nil || t.DType == "" || t.Shape == nil ||
			slices.ContainsFunc(t.Shape, func(n int64) bool { return n < 0 }) {
			return nil, hint.With(fmt.Errorf("tensor %q has no valid dtype and shape", name), "save the checkpoint again")
		}
		tensors = append(tensors, t)
	}
	return tensors, nil
}

func headerBytes(r io.Reader) ([]byte, error) {
	var prefix [8]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	if string(prefix[:]) == "version " {
		return nil, hint.With(errors.New("this is a Git LFS pointer, not the weights"), "run git lfs pull")
	}
	length := binary.LittleEndian.Uint64(prefix[:])
	if length > maxHeader {
		return nil, hint.With(errors.New("not a safetensors file"), "save the model with save_pretrained")
	}
	var header bytes.Buffer // which grows with what is there, not with what the file claims
	_, err := io.CopyN(&header, r, int64(length))
	return header.Bytes(), err
}
