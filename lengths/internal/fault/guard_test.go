package fault

import (
	"strings"
	"testing"

	flatbuffers "github.com/google/flatbuffers/go"
)

func guarded(read func(data []byte)) (err error) {
	defer Guard(&err)
	read(nil)
	return nil
}

func TestALibrarysPanicIsDamage(t *testing.T) {
	err := guarded(func(data []byte) { flatbuffers.GetUint32(data) })
	if err == nil || !strings.HasPrefix(err.Error(), "the file is damaged") {
		t.Errorf("got %v", err)
	}
}

func TestOurOwnPanicIsNot(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("the panic was swallowed")
		}
	}()
	t.Error(guarded(func(data []byte) { data[0]++ }))
}
