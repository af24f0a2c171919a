package lengths

import (
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"runtime"
	"slices"
	"testing"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/parquet-go/parquet-go"
	"pgregory.net/rapid"
)

var everyRow = &SampleOptions{MaxRows: math.MaxInt32, MaxTokens: math.MaxInt64}

func rowOf(number int, s sample) Row {
	row := Row{Number: number, Tokens: []int32{}, Labelled: []bool{}}
	for i, flag := range s.Mask {
		if flag != 0 {
			row.Tokens, row.Labelled = append(row.Tokens, s.IDs[i]), append(row.Labelled, s.Labels[i] != -100)
		}
	}
	return row
}

// In every format, the sample has the right tokens for its rows, and stays within its bounds.
func TestSampledRowsHaveTheirTokens(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		samples := someSamples(rapid.IntRange(1, 60).Draw(rt, "rows"), rapid.IntRange(0, 90).Draw(rt, "longest"))
		var paths []string
		for part := range slices.Chunk(samples, rapid.IntRange(20, 60).Draw(rt, "rows in a file")) {
			f := tableFixtures[rapid.IntRange(0, len(tableFixtures)-1).Draw(rt, "format")]
			paths = append(paths, write(dir, fmt.Sprint(len(paths), f.name), f.encode(part)))
		}
		opts := SampleOptions{
			Seed: rapid.Uint64().Draw(rt, "seed"), MinRows: rapid.IntRange(1, 5).Draw(rt, "fewest rows"),
			MaxRows: rapid.IntRange(1, 70).Draw(rt, "most rows"), MaxTokens: rapid.Int64Range(0, 3000).Draw(rt, "most tokens"),
		}
		table, err := Read(t.Context(), paths, Options{Sample: &opts})
		wantLengths(t, table, err, lengthsOf(samples)...)

		var tokens int64
		for i, row := range table.Sample {
			if want := rowOf(row.Number, samples[row.Number]); !reflect.DeepEqual(row, want) || i > 0 && row.Number <= table.Sample[i-1].Number {
				rt.Fatalf("got %v at %d, want %v in order", row, i, want)
			}
			tokens += int64(len(row.Tokens))
		}
		n := len(table.Sample)
		tooMany := n > opts.MinRows && (n > opts.MaxRows || tokens > opts.MaxTokens)
		tooFew := n < len(samples) && (n < opts.MinRows || n < opts.MaxRows && tokens+int64(slices.Max(table.Lengths)) <= opts.MaxTokens)
		if tooMany || tooFew {
			rt.Fatalf("got %d of %d rows, with %d tokens", n, len(samples), tokens)
		}
	})
}

func TestSampleIsUniformAndIgnoresThreads(t *testing.T) {
	const rows, wanted = 20000, 1000
	path := write(t.TempDir(), "data.jsonl", jsonLines(someSamples(rows, 9)))
	draw := func(seed uint64, threads int) []Row {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(threads))
		return must(Read(t.Context(), []string{path}, Options{Sample: &SampleOptions{Seed: seed, MaxRows: wanted, MaxTokens: math.MaxInt64}})).Sample
	}
	sample := draw(1, 1)
	if !reflect.DeepEqual(sample, draw(1, 8)) || reflect.DeepEqual(sample, draw(2, 1)) {
		t.Error("the sample must depend on the seed, and not on the threads")
	}
	var tenths [10]int
	for _, row := range sample {
		tenths[10*row.Number/rows]++
	}
	if slices.Min(tenths[:]) < 70 || slices.Max(tenths[:]) > 130 {
		t.Errorf("the tenths of the file gave %v rows", tenths)
	}
}

func TestWhichTokensAreLabelled(t *testing.T) {
	type flags struct {
		IDs  []int64 `parquet:"input_ids,list"`
		Mask []bool  `parquet:"completion_mask,list"`
	}
	lists := func(ids, mask arrow.DataType, row string) string {
		fields := []arrow.Field{{Name: "input_ids", Type: arrow.ListOf(ids)}, {Name: "loss_mask", Type: arrow.ListOf(mask)}}
		return string(arrowOf(false, fields, []string{"[" + row + "]"}))
	}
	last := []bool{false, false, true}
	for _, c := range []struct {
		name, data, column string
		want               []bool
	}{
		{"none.jsonl", `{"input_ids": [5, 6, 7]}`, "", nil},
		{"bare.jsonl", "[5, 6, 7]\n[8]\n", "", nil},
		{"null.jsonl", `{"input_ids": [5, 6, 7], "completion_mask": null}`, "", nil},
		{"floats.jsonl", `{"input_ids": [5.0, 6e0, 7], "labels": [-100.0, -1e2, 7.0]}`, "", last},
		{"masks.jsonl", `{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [true, false, true]}`, "", last},
		{"both.jsonl", `{"input_ids": [5, 6, 7], "completion_mask": [1, 1, 0], "labels": [-100, -100, 7]}`, "", last},
		{"padded.jsonl", `{"input_ids": [-1, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "labels": [9, -100, -100, 7]}`, "", last},
		{"pair.jsonl", `{"chosen_input_ids": [5, 6, 7], "chosen_labels": [-100, -100, 7], "labels": 1}`, "chosen_input_ids", last},
		{"python.csv", "Input IDs,Loss Mask\n[5 6 7],\"[False, False, True]\"\n", "", last},
		{"flags.parquet", string(parquetOf[flags](parquet.DataPageVersion(2))([]flags{{[]int64{5, 6, 7}, last}})), "", last},
		{"flags.arrow", lists(arrow.PrimitiveTypes.Uint16, arrow.FixedWidthTypes.Boolean, `{"input_ids": [5, 6, 7], "loss_mask": [false, false, true]}`), "", last},
		{"floats.arrow", lists(arrow.PrimitiveTypes.Int64, arrow.PrimitiveTypes.Float32, `{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}`), "", last},
	} {
		t.Run(c.name, func(t *testing.T) {
			table := must(readData(t, c.name, c.data, Options{Column: c.column, Sample: everyRow}))
			if want := (Row{0, []int32{5, 6, 7}, c.want}); !reflect.DeepEqual(table.Sample[0], want) {
				t.Errorf("got %v, want %v", table.Sample[0], want)
			}
		})
	}
}

func TestLengthsAloneGiveNoSample(t *testing.T) {
	t.Chdir(t.TempDir())
	tokens := write(".", "tokens.jsonl", jsonLines(someSamples(5, 9)))
	for _, f := range bareFixtures {
		paths := []string{tokens, write(".", f.name, f.encode(someSamples(5, 9)))}
		if table := must(Read(t.Context(), paths, Options{Sample: everyRow})); table.Sample != nil {
			t.Errorf("%s gave a sample", f.name)
		}
	}
	for _, column := range []string{"input_ids+input_ids", "labels", "attention_mask"} {
		if table := must(Read(t.Context(), []string{tokens}, Options{Column: column, Sample: everyRow})); table.Sample != nil {
			t.Errorf("%s gave a sample", column)
		}
	}
}

// These rows have lengths, so they are refused only when tokens are asked for.
func TestBadTokensAndLabels(t *testing.T) {
	for row, want := range map[string]string{
		`{"input_ids": [1, null]}`:                           `column "input_ids" holds null or NaN at index 1, not a token id`,
		`{"input_ids": [1, 2.5]}`:                            `column "input_ids" holds 2.5 at index 1, not a token id`,
		`{"input_ids": [1, 4294967296]}`:                     `column "input_ids" holds 4294967296 at index 1, not a token id`,
		`{"input_ids": [1, 2], "attention_mask": [1, null]}`: `column "attention_mask" holds null or NaN at index 1, not 0 or 1`,
		`{"input_ids": [1, 2], "labels": [-1, 2]}`:           `column "labels" holds -1 at index 0, not a token id or -100`,
		`{"input_ids": [1, 2], "labels": [2]}`:               `column "labels" has a length of 1, but the tokens have a length of 2`,
		`{"input_ids": [1, 2], "labels": 1}`:                 `column "labels" holds a single number, not a list`,
		`{"input_ids": [1, 2], "labels": null}`:              `column "labels" holds null, not a list`,
		`{"input_ids": [1, 2], "loss_mask": [0, 0.5]}`:       `column "loss_mask" holds 0.5 at index 1, not 0 or 1`,
	} {
		text := `{"input_ids": [1]}` + "\n\n" + row
		must(readData(t, "a.jsonl", text, Options{}))
		_, err := readData(t, "a.jsonl", text, Options{Sample: everyRow})
		wantError(t, err, "a.jsonl:3: "+want)
	}

	type nullable struct {
		IDs []*int32 `json:"input_ids" parquet:"input_ids,list" parquet-element:",optional"`
	}
	rows := []nullable{{[]*int32{new(int32(1))}}, {[]*int32{new(int32(1)), nil}}}
	fields := []arrow.Field{{Name: "input_ids", Type: arrow.ListOf(arrow.PrimitiveTypes.Int32)}}
	for name, data := range map[string][]byte{
		"a.parquet": parquetOf[nullable]()(rows),
		"a.arrow":   arrowOf(false, fields, []string{string(must(json.Marshal(rows)))}),
	} {
		_, err := readData(t, name, data, Options{Sample: everyRow})
		wantError(t, err, name+`: row 1: column "input_ids" holds null or NaN at index 1`)
	}
}
