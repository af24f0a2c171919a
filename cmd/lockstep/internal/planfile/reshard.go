package planfile

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"strconv"

	"github.com/lockstep/lockstep/reshard"
)

type reshardTensor struct {
	Name        string  `json:"name"`
	Shape       []int64 `json:"shape"`
	ElementSize int     `json:"element_size"`
}

// EncodeReshard writes a resharding plan in the format that docs/formats.md describes. The file
// lists each part of each tensor, and so can be far larger than the plan: it is never held whole.
func EncodeReshard(w io.Writer, plan *reshard.StackedPlan, tensors []reshard.Tensor) error {
	s := stream{w: bufio.NewWriterSize(w, 1<<20)}
	s.text(`{"format":"lockstep.reshard","version":1,"summary":`)
	s.value(plan.Summary)
	writeList(&s, "tensors", tensors, func(t reshard.Tensor) {
		s.value(reshardTensor{t.Name, append([]int64{}, t.Shape...), t.ElementSize})
	})
	writeList(&s, "buckets", plan.Buckets, func(b reshard.Bucket) {
		s.text(`{"bytes":`)
		s.value(b.Bytes)
		writeList(&s, "parts", b.Parts, func(p reshard.Part) { s.parts(plan.Unstack(p)) })
		s.text("}")
	})
	writeList(&s, "copies", plan.Copies, func(c reshard.Copy) { s.value(c) })
	writeList(&s, "transfers", plan.Transfers, func(t reshard.Transfer) { s.value(t) })
	s.text("}\n")
	return cmp.Or(s.err, s.w.Flush())
}

// A stream writes JSON piece by piece, and stops at its first error.
type stream struct {
	w   *bufio.Writer
	err error
}

func (s *stream) write(text []byte) {
	if s.err == nil {
		_, s.err = s.w.Write(text)
	}
}

func (s *stream) text(text string) { s.write(append(s.w.AvailableBuffer(), text...)) }

func (s *stream) value(value any) { s.write(s.marshal(value)) }

func (s *stream) marshal(value any) []byte {
	text, err := json.Marshal(value)
	s.err = cmp.Or(s.err, err)
	return text
}

// parts writes the same box of each of some tensors.
func (s *stream) parts(tensors []int, box reshard.Box) {
	fields := bytes.TrimPrefix(s.marshal(box), []byte("{"))
	for i, tensor := range tensors {
		text := s.w.AvailableBuffer()
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(append(text, `{"tensor":`...), int64(tensor), 10)
		s.write(append(append(text, ','), fields...))
	}
}

// writeList writes a field that is not the first of its object.
func writeList[T any](s *stream, key string, items []T, write func(T)) {
	s.text(`,"` + key + `":[`)
	for i, item := range items {
		if i > 0 {
			s.text(",")
		}
		write(item)
	}
	s.text("]")
}
