package lengths

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/dataset"
	"github.com/lockstep/lockstep/lengths/internal/oracle"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

func readBytes(t *testing.T, data []byte, opts Options) (*Table, error) {
	opts.Stdin = bytes.NewReader(data)
	return Read(t.Context(), []string{"-"}, opts)
}

// Whatever is read as JSON Lines has the rows that encoding/json finds.
func FuzzJSONLines(f *testing.F) {
	f.Add(jsonLines(someSamples(3, 9)))
	f.Add([]byte("{\"input_ids\":[1,null]}\r\n\n{\"attention_mask\":null,\"input\\u005fids\":[]}"))
	f.Fuzz(func(t *testing.T, rest []byte) {
		text := append([]byte(`{"input_ids":[],"attention_mask":[]}`+"\n"), rest...)
		table, err := readBytes(t, text, Options{})
		if err != nil || oracle.BeyondStrictJSON(text) {
			return
		}
		var want []int32
		unmasked := make(map[int]json.RawMessage) // the tokens of rows without padding
		for line := range bytes.Lines(text) {
			if line = bytes.Trim(line, source.Blanks+source.BOM+source.DOSEnd); len(line) == 0 {
				continue
			}
			var row map[string]json.RawMessage
			check(json.Unmarshal(line, &row))
			ids, ok := oracle.StrictTally(row["input_ids"])
			if !ok {
				t.Fatalf("read %q, which has no tokens", line)
			}
			mask, _ := oracle.StrictTally(row["attention_mask"])
			if mask.Zeros == 0 {
				unmasked[len(want)] = row["input_ids"]
			}
			want = append(want, int32(ids.Items-mask.Zeros))
		}
		wantLengths(t, table, nil, want...)

		if table, err = readBytes(t, text, Options{Sample: everyRow}); err != nil {
			return
		}
		for i, row := range table.Sample {
			var ids []any
			if json.Unmarshal(unmasked[i], &ids) != nil {
				continue
			}
			for j, id := range ids {
				if number, isNumber := id.(float64); isNumber && number != float64(row.Tokens[j]) {
					t.Fatalf("row %d has the tokens %v, want %v", i, row.Tokens, ids)
				}
			}
		}
	})
}

// fuzzFormat damages files of one format. Each must give a sound table, or an error that
// names the file and a fix.
func fuzzFormat(f *testing.F, endings ...string) {
	for _, fixture := range allFixtures {
		if slices.Contains(endings, dataset.Extension(fixture.name)) {
			f.Add(fixture.encode(someSamples(5, 9)), true)
			f.Add(fixture.encode(someSamples(1, 9)), false)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte, grouped bool) {
		var opts Options
		if grouped {
			opts.GroupColumn = "prompt"
		}
		for _, opts.Sample = range []*SampleOptions{nil, {MaxRows: 2, MaxTokens: 1000}} {
			table, err := readBytes(t, data, opts)
			switch {
			case err != nil:
				if !strings.HasPrefix(err.Error(), "standard input:") || hint.Of(err) == "" {
					t.Fatalf("error %q lacks the file or a fix", err)
				}
			case slices.Min(table.Lengths) < 0, grouped && len(table.Groups) != len(table.Lengths):
				t.Fatalf("got lengths %v in groups %v", table.Lengths, table.Groups)
			case slices.ContainsFunc(table.Sample, func(row Row) bool {
				return len(row.Tokens) != int(table.Lengths[row.Number]) || row.Labelled != nil && len(row.Labelled) != len(row.Tokens)
			}):
				t.Fatalf("got the sample %v for lengths %v", table.Sample, table.Lengths)
			}
		}
	})
}

func FuzzParquet(f *testing.F) { fuzzFormat(f, ".parquet") }
func FuzzArrow(f *testing.F)   { fuzzFormat(f, ".arrow") }
func FuzzPacked(f *testing.F)  { fuzzFormat(f, ".npy", ".idx") }
func FuzzText(f *testing.F)    { fuzzFormat(f, ".csv", ".tsv", ".txt", ".json", ".jsonl") }
