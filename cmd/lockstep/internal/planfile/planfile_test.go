package planfile_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/pack"
)

// Users keep plans, so these bytes may change only with the format's version.
func TestPackFormatVersion1(t *testing.T) {
	plan := &pack.Plan{
		Ranks: 2, Accum: 1,
		Samples: []int32{0, 258}, Offsets: []int32{0, 1, 2}, Starts: []int32{8, 0},
		Summary: pack.Summary{Samples: 2, Steps: 1, Fill: 0.5},
	}
	const header = `{"__metadata__":{"accum":"1","align":"1","format":"lockstep.pack","max_tokens":"8","ranks":"2",` +
		`"summary":"{\"samples\":2,\"tokens\":0,\"steps\":1,\"min_steps\":0,\"fill\":0.5,\"busy\":0,` +
		`\"gain_over_padded\":0,\"gain_over_unbalanced\":0,\"filler_batches\":0,\"empty_samples\":0,` +
		`\"too_long_samples\":0,\"too_long_tokens_lost\":0,\"drop_last_samples\":0}","version":"1"},` +
		`"filler":{"dtype":"I32","shape":[0],"data_offsets":[20,20]},` +
		`"offsets":{"dtype":"I32","shape":[3],"data_offsets":[8,20]},` +
		`"samples":{"dtype":"I32","shape":[2],"data_offsets":[0,8]},` +
		`"starts":{"dtype":"I32","shape":[2],"data_offsets":[20,28]}}`
	padded := header + "       "[:-len(header)&7]
	want := append(binary.LittleEndian.AppendUint64(nil, uint64(len(padded))), padded...)
	for _, value := range []uint32{0, 258, 0, 1, 2, 8, 0} {
		want = binary.LittleEndian.AppendUint32(want, value)
	}

	var got bytes.Buffer
	if err := planfile.EncodePack(&got, plan, pack.Options{MaxTokens: 8}); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got.Bytes(), want) {
		t.Errorf("got  %q\nwant %q", got.Bytes(), want)
	}
}

func TestSaveIsAllOrNothing(t *testing.T) {
	failed := errors.New("failed")
	for name, c := range map[string]struct {
		encode, check error
		want          string
	}{
		"both pass":       {nil, nil, "new"},
		"the write fails": {failed, nil, "old"},
		"the check fails": {nil, failed, "old"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "plan")
			if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
				t.Fatal(err)
			}
			encode := func(w io.Writer) error {
				_, err := io.WriteString(w, "new")
				return errors.Join(err, c.encode)
			}
			err := planfile.Save(path, encode, func() error { return c.check })
			if errors.Is(err, failed) != (c.want == "old") {
				t.Errorf("got error %v", err)
			}
			if got, _ := os.ReadFile(path); string(got) != c.want {
				t.Errorf("the file holds %q", got)
			}
			if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 {
				t.Errorf("the directory holds %v", files)
			}
		})
	}
}
