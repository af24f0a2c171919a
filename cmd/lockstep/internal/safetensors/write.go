// Package safetensors writes the safetensors format: the length of a JSON header as a
// little-endian u64, the header, then the tensors' bytes with no gaps.
package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"unsafe"
)

// A Vector is a named tensor of one dimension.
type Vector struct {
	Name   string
	Values []int32
}

type entry struct {
	DType   string `json:"dtype"`
	Shape   [1]int `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
}

// Write encodes vectors and metadata. Equal arguments give equal bytes.
func Write(w io.Writer, metadata map[string]string, vectors ...Vector) error {
	entries, end := map[string]any{"__metadata__": metadata}, 0
	for _, v := range vectors {
		start := end
		end += 4 * len(v.Values)
		entries[v.Name] = entry{"I32", [1]int{len(v.Values)}, [2]int{start, end}}
	}
	header, err := json.Marshal(entries) // sorts keys
	if err != nil {
		return err
	}
	for len(header)%8 != 0 { // so that readers can map the tensors
		header = append(header, ' ')
	}
	if _, err := w.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)); err != nil {
		return err
	}
	for _, v := range vectors {
		// Every supported processor is little-endian, so memory is already in file order.
		if _, err := w.Write(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(v.Values))), 4*len(v.Values))); err != nil {
			return err
		}
	}
	return nil
}
