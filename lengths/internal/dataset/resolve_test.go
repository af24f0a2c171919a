package dataset

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
)

// python/tests/test_lengths.py holds these rules against the real load_dataset.
func TestResolve(t *testing.T) {
	const shards = `{"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}`
	saved := map[string]string{
		"d/dataset_dict.json": `{"splits": ["train", "test"]}`, "d/train/state.json": shards, "d/test/state.json": shards,
	}
	card := func(configs string) map[string]string {
		return map[string]string{"d/README.md": "---\nconfigs: " + configs + "\n---\n"}
	}
	for _, test := range []struct {
		about, files string
		texts        map[string]string
		paths, split string
		want         string
		warning, err string
	}{
		{about: "paths keep their order", files: "a b", paths: "b a", want: "b a"},
		{about: "a glob sorts by bytes", files: "p2 p10 pA .p", paths: "*", want: "p10 p2 pA"},
		{about: "a glob at any depth", files: "d/a/x d/a-x d/.git/x d/README.md", paths: "d/**", want: "d/a-x d/a/x"},
		{about: "a name that looks like a glob", files: "a[1] a1", paths: "a[1]", want: "a[1]"},
		{about: "an empty glob", paths: "no/*.jsonl", err: "no/*.jsonl: the glob matches nothing"},
		{about: "a missing file", paths: "a.jsonl", err: "a.jsonl: no such file"},
		{about: "a file twice", files: "a", paths: "a ./a", want: "a ./a", warning: "named twice"},
		{about: "standard input twice", paths: "- -", err: "standard input is named twice"},
		{about: "a split of a file", files: "a", paths: "a", split: "test", err: `a: no split "test"`},

		{about: "a Megatron prefix", files: "c.bin c.idx", paths: "c", want: "c.idx"},
		{about: "Megatron's tokens", files: "c.bin c.idx", paths: "c.bin", want: "c.idx"},
		{about: "both of Megatron's files", files: "c.bin c.idx", paths: "c.*", want: "c.idx"},

		{about: "saved splits", files: "d/train/cache-1.arrow", texts: saved, paths: "d", want: "d/train/b.arrow d/train/a.arrow"},
		{about: "a saved split", texts: saved, paths: "d", split: "test", want: "d/test/b.arrow d/test/a.arrow"},
		{about: "an absent split", texts: saved, paths: "d", split: "dev", err: `d: no split "dev" among "train", "test"`},
		{about: "a damaged state", texts: map[string]string{"d/state.json": "{"}, paths: "d", err: "d: state.json: the file is damaged"},
		{about: "above a saved dataset", files: "d/train/dataset_info.json", texts: saved, paths: ".", err: ".: it holds a saved dataset in d/t"},
		{
			about: "a glob over caches", files: "d/test/a.arrow d/test/cache-1.arrow", texts: saved, paths: "d/test/*.arrow",
			want: "d/test/a.arrow d/test/cache-1.arrow", warning: "a cache left by Dataset.map",
		},

		{about: "splits side by side", files: "d/train.jsonl d/test.jsonl d/README.md", paths: "d", want: "d/train.jsonl"},
		{about: "a split's other names", files: "d/train.csv d/dev.csv", paths: "d", split: "validation", want: "d/dev.csv"},
		{about: "the only split", files: "d/test.csv", paths: "d", want: "d/test.csv"},
		{about: "no train split", files: "d/dev.csv d/test.csv", paths: "d", err: `d: no split "train" among "test", "validation"`},
		{about: "a file in no split", files: "d/train.csv d/more.csv", paths: "d", want: "d/train.csv", warning: `left out "more.csv"`},
		{about: "a file in two splits", files: "d/train_eval.csv", paths: "d", err: "d: train_eval.csv has more than one split's name"},
		{about: "notes beside data", files: "d/a.parquet d/LICENSE.txt d/_SUCCESS", paths: "d", want: "d/a.parquet", warning: "LICENSE.txt"},
		{about: "two formats", files: "d/a.parquet d/a.jsonl", paths: "d", err: "d: it mixes JSON (a.jsonl) with Parquet (a.parquet)"},
		{about: "no data", files: "d/train.py", paths: "d", err: "d: the directory holds no data files"},

		{about: "a card", files: "d/a.csv d/b.csv", texts: card("[{data_files: [b.csv, a*]}]"), paths: "d", want: "d/b.csv d/a.csv"},
		{about: "a card's absent files", texts: card("[{data_files: a*}]"), paths: "d", err: `d: README.md puts a* in split "train"`},
		{about: "a card with no default", texts: card("[{config_name: en}, {config_name: de}]"), paths: "d", err: `d: README.md lists the configurations "en", "de"`},
	} {
		t.Run(test.about, func(t *testing.T) {
			t.Chdir(t.TempDir())
			for name := range strings.FieldsSeq(test.files) {
				create(t, name, "")
			}
			for name, text := range test.texts {
				create(t, name, text)
			}
			found, err := Resolve(strings.Fields(test.paths), test.split)
			if test.err != "" {
				if err == nil || !strings.HasPrefix(err.Error(), test.err) || hint.Of(err) == "" {
					t.Fatalf("got error %v with hint %q, want %q and a hint", err, hint.Of(err), test.err)
				}
				return
			}
			if err != nil || !slices.Equal(found.Files, strings.Fields(test.want)) {
				t.Fatalf("got %v, %v; want %s", found, err, test.want)
			}
			if got := strings.Join(found.Warnings, "\n"); (got == "") != (test.warning == "") || !strings.Contains(got, test.warning) {
				t.Errorf("got warnings %q, want %q", got, test.warning)
			}
		})
	}
}

func create(t *testing.T, path, text string) {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
		t.Fatal(err)
	}
}
