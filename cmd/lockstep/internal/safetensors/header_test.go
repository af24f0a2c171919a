package safetensors

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
)

func framed(header string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header
}

func TestReadHeaderStopsAtTheData(t *testing.T) {
	var file bytes.Buffer
	if err := Write(&file, map[string]string{"a": "b"}, NewVector("y", []int32{1, 2}), NewVector[int32]("x", nil)); err != nil {
		t.Fatal(err)
	}
	got, err := ReadHeader(&file)
	if want := []Tensor{{"x", "I32", []int64{0}}, {"y", "I32", []int64{2}}}; !reflect.DeepEqual(got, want) || file.Len() != 8 {
		t.Errorf("got %v, %v, and %d bytes are left", got, err, file.Len())
	}
}

var broken = map[string]string{
	"":                                   "ends inside its header",
	framed(`{"a": {}}`)[:12]:             "ends inside its header",
	"version https://git-lfs.github.com": "Git LFS pointer",
	"PK\x03\x04 a pickle":                "not a safetensors file",
	framed(`[]`):                         "not a JSON object",
	framed(`{"a": {"dtype": "F32"}}`):    `"a" has no valid`,
	framed(`{"a": {"dtype": "F32", "shape": [-1]}}`): `"a" has no valid`,
}

func TestReadHeaderRefusesOtherFiles(t *testing.T) {
	for file, want := range broken {
		if _, err := ReadHeader(strings.NewReader(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %s", file, err, want)
		}
	}
}

func FuzzReadHeader(f *testing.F) {
	f.Add(framed(`{"a": {"dtype": "F32", "shape": [1, 2]}}`))
	for file := range broken {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file string) {
		if _, err := ReadHeader(strings.NewReader(file)); err != nil && hint.Of(err) == "" {
			t.Errorf("%v has no hint", err)
		}
	})
}
