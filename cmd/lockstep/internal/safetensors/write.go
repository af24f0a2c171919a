// Package safetensors writes the safetensors format: the length of a JSON header as a
// little-endian u64, the header, then the tensors' bytes with no gaps.
package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"strconv"
	"unsafe"
)

// A Vector is a named tensor of one dimension.
type Vector struct {
	name, dtype string
	length      int
	data        []byte
}

// NewVector names some values, without copying them.
func NewVector[T int32 | int64](name string, values []T) Vector {
	size := int(unsafe.Sizeof(T(0)))
	// Every supported processor is little-endian, so memory is already in file order.
	data := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), size*len(values))
	return Vector{name, "I" + strconv.Itoa(8*size), len(values), data}
}

type entry struct {
	DType   string `json:"dtype"`
	Shape   [1]int `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
}

// Write encodes vectors and metadata. Equal arguments give equal bytes. List vectors of int64 first,
// so that every vector is aligned for readers that map the file.
func Write(w io.Writer, metadata map[string]string, vectors ...Vector) error {
	entries, end := map[string]any{"__metadata__": metadata}, 0
	for _, v := range vectors {
		start := end
		end += len(v.data)
		entries[v.name] = entry{v.dtype, [1]int{v.length}, [2]int{start, end}}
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
		if _, err := w.Write(v.data); err != nil {
			return err
		}
	}
	return nil
}
