package lengths

import (
	"bytes"
	"encoding/binary"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/ipc"
	"github.com/apache/arrow-go/v18/arrow/memory"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go"
)

// Fixtures come from other people's encoders wherever a format has one.

// A sample is a row as a tokenizer leaves it, with a decoy in its text.
type sample struct {
	Text   string  `json:"text" parquet:"text"`
	IDs    []int32 `json:"input_ids" parquet:"input_ids,list"`
	Mask   []int32 `json:"attention_mask" parquet:"attention_mask,list"`
	Labels []int32 `json:"labels" parquet:"labels,list"`
	Prompt string  `json:"prompt" parquet:"prompt,dict"`
	Pair   int64   `json:"pair" parquet:"pair,delta"`
}

func newSample(length, left, right, group int) sample {
	s := sample{
		Text:   "é \"input_ids\": [1, 2],\n\\",
		IDs:    []int32{},
		Mask:   []int32{},
		Labels: []int32{},
		Prompt: strings.Repeat("a \"long\" prompt ", group%3) + strconv.Itoa(group),
		Pair:   int64(group-2) << 33,
	}
	for i := range left + length + right {
		s.IDs, s.Mask = append(s.IDs, int32((i+group)*7919%50021)), append(s.Mask, 0)
		if s.Labels = append(s.Labels, -100); (i+group)%5 > 1 {
			s.Labels[i] = s.IDs[i]
		}
		if left <= i && i < left+length {
			s.Mask[i] = 1
		}
	}
	return s
}

// A fixture is a way to write samples.
type fixture struct {
	name   string
	encode func([]sample) []byte
}

// tableFixtures have columns.
var tableFixtures = []fixture{
	{"data.jsonl", jsonLines},
	{"data.jsonl.gz", func(s []sample) []byte { return gzipped(jsonLines(s)) }},
	{"data.jsonl.zst", func(s []sample) []byte { return must(zstd.NewWriter(nil)).EncodeAll(jsonLines(s), nil) }},
	{"data.json", func(s []sample) []byte { return must(json.Marshal(s)) }},
	{"indented.json", func(s []sample) []byte { return must(json.MarshalIndent(s, "", " ")) }},
	{"data.csv", delimited(',', ", ")},
	{"numpy.tsv", delimited('\t', " ")},
	{"v1.parquet", parquetOf[sample](parquet.DataPageVersion(1), parquet.Compression(&parquet.Snappy))},
	{"v2.parquet", parquetOf[sample](parquet.DataPageVersion(2), parquet.Compression(&parquet.Zstd))},
	{"small.parquet", parquetOf[sample](parquet.PageBufferSize(64), parquet.MaxRowsPerRowGroup(7),
		parquet.DefaultEncodingFor(parquet.Int32, &parquet.RLEDictionary))},
	{"stream.arrow", arrowSamples(false, arrow.BinaryTypes.String)},
	{"zstd.arrow", arrowSamples(false, arrow.BinaryTypes.StringView, ipc.WithZstd())},
	{"file.arrow", arrowSamples(true, arrow.BinaryTypes.LargeString, ipc.WithLZ4())},
	{"dictionary.arrow", arrowSamples(false,
		&arrow.DictionaryType{IndexType: arrow.PrimitiveTypes.Int16, ValueType: arrow.BinaryTypes.String})},
}

// bareFixtures hold lengths alone.
var bareFixtures = []fixture{
	{"lengths.txt", func(s []sample) (text []byte) {
		for _, length := range lengthsOf(s) {
			text = fmt.Appendln(text, length)
		}
		return text
	}},
	{"lengths.json", func(s []sample) []byte { return must(json.Marshal(lengthsOf(s))) }},
	{"int32.npy", func(s []sample) []byte { return npyOf("<i4", lengthsOf(s)) }},
	{"int64.npy", func(s []sample) []byte { return npyOf("<i8", converted[int64](lengthsOf(s))) }},
	{"uint16.npy", func(s []sample) []byte { return npyOf(">u2", converted[uint16](lengthsOf(s))) }},
	{"float32.npy", func(s []sample) []byte { return npyOf("<f4", converted[float32](lengthsOf(s))) }},
	{"corpus.idx", func(s []sample) []byte { return megatronIndex(lengthsOf(s)) }},
}

var allFixtures = slices.Concat(tableFixtures, bareFixtures)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func lengthsOf(samples []sample) []int32 {
	lengths := make([]int32, len(samples))
	for i, s := range samples {
		for _, flag := range s.Mask {
			lengths[i] += flag
		}
	}
	return lengths
}

func converted[T int64 | uint16 | float32](lengths []int32) (out []T) {
	for _, length := range lengths {
		out = append(out, T(length))
	}
	return out
}

func jsonLines(samples []sample) (text []byte) {
	for _, s := range samples {
		text = append(append(text, must(json.Marshal(s))...), '\n')
	}
	return text
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	must(w.Write(data))
	check(w.Close())
	return out.Bytes()
}

func delimited(delimiter rune, separator string) func([]sample) []byte {
	list := func(items []int32) string { return strings.ReplaceAll(fmt.Sprint(items), " ", separator) }
	return func(samples []sample) []byte {
		records := [][]string{{"text", "input_ids", "attention_mask", "labels", "prompt", "pair"}}
		for _, s := range samples {
			records = append(records, []string{s.Text, list(s.IDs), list(s.Mask), list(s.Labels), s.Prompt, fmt.Sprint(s.Pair)})
		}
		var out bytes.Buffer
		w := csv.NewWriter(&out)
		w.Comma = delimiter
		check(w.WriteAll(records))
		return out.Bytes()
	}
}

func parquetOf[Row any](options ...parquet.WriterOption) func([]Row) []byte {
	return func(rows []Row) []byte {
		var out bytes.Buffer
		check(parquet.Write(&out, rows, options...))
		return out.Bytes()
	}
}

func arrowSamples(asFile bool, prompt arrow.DataType, options ...ipc.Option) func([]sample) []byte {
	fields := []arrow.Field{
		{Name: "text", Type: arrow.BinaryTypes.StringView},
		{Name: "input_ids", Type: arrow.ListOf(arrow.PrimitiveTypes.Int32)},
		{Name: "attention_mask", Type: arrow.LargeListOf(arrow.PrimitiveTypes.Int8)},
		{Name: "labels", Type: arrow.ListOf(arrow.PrimitiveTypes.Int64)},
		{Name: "prompt", Type: prompt},
		{Name: "pair", Type: arrow.PrimitiveTypes.Int64},
	}
	return func(samples []sample) []byte {
		var batches []string
		for part := range slices.Chunk(samples, 1+len(samples)/3) {
			batches = append(batches, string(must(json.Marshal(part))))
		}
		return arrowOf(asFile, fields, batches, options...)
	}
}

// arrowOf writes batches that are given as JSON arrays of rows.
func arrowOf(asFile bool, fields []arrow.Field, batches []string, options ...ipc.Option) []byte {
	var out bytes.Buffer
	schema := arrow.NewSchema(fields, nil)
	options = append(slices.Clip(options), ipc.WithSchema(schema))
	var w interface {
		Write(arrow.RecordBatch) error
		Close() error
	} = ipc.NewWriter(&out, options...)
	if asFile {
		w = must(ipc.NewFileWriter(&out, options...))
	}
	for _, rows := range batches {
		record, _, err := array.RecordFromJSON(memory.DefaultAllocator, schema, strings.NewReader(rows))
		check(err)
		check(w.Write(record))
	}
	check(w.Close())
	return out.Bytes()
}

func npyOf[T any](descr string, numbers []T) []byte {
	var order binary.ByteOrder = binary.LittleEndian
	if descr[0] == '>' {
		order = binary.BigEndian
	}
	return must(binary.Append(npyHeader(descr, fmt.Sprintf("(%d,)", len(numbers))), order, numbers))
}

func npyHeader(descr, shape string) []byte {
	header := fmt.Sprintf("{'descr': '%s', 'fortran_order': False, 'shape': %s, }", descr, shape)
	return fmt.Appendf(nil, "\x93NUMPY\x01\x00\x76\x00%-117s\n", header)
}

func megatronIndex(lengths []int32) []byte {
	n := len(lengths)
	data := []byte("MMIDIDX\x00\x00")
	for _, part := range []any{uint64(1), uint8(8), uint64(n), uint64(2), lengths, make([]int64, n), []int64{0, int64(n)}} {
		data = must(binary.Append(data, binary.LittleEndian, part))
	}
	return data
}

// write saves a file below dir and returns its path.
func write[Data string | []byte](dir, name string, data Data) string {
	path := filepath.Join(dir, name)
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path, []byte(data), 0o644))
	return path
}

// readData reads data as a file with the given name in the working directory.
func readData[Data string | []byte](t *testing.T, name string, data Data, opts Options) (*Table, error) {
	t.Chdir(t.TempDir())
	return Read(t.Context(), []string{write(".", name, data)}, opts)
}
