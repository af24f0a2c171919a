package lengths

import (
	"encoding/binary"
	"math"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/parquet-go/parquet-go"

	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A fileCase is a small file and what comes of it: lengths and the start of each warning,
// or the start of an error after the file's name.
type fileCase struct {
	about, name, data string
	opts              Options
	want              []int32
	groups            []int32
	warning, err      string
}

func runCases(t *testing.T, cases []fileCase) {
	for _, c := range cases {
		t.Run(c.about, func(t *testing.T) {
			table, err := readData(t, c.name, c.data, c.opts)
			if c.err != "" {
				wantError(t, err, c.name+c.err)
				return
			}
			wantLengths(t, table, err, c.want...)
			if !slices.Equal(table.Groups, c.groups) {
				t.Errorf("got groups %v, want %v", table.Groups, c.groups)
			}
			if got := strings.Join(table.Warnings, "\n"); (got == "") != (c.warning == "") || !strings.Contains(got, c.warning) {
				t.Errorf("got warnings %q, want %q", got, c.warning)
			}
		})
	}
}

// Each text gives 5, 0 and 512 however it is saved.
func TestTextAsPeopleSaveIt(t *testing.T) {
	texts := map[string]string{
		"plain.txt":      "5\n0\n512\n",
		"floats.txt":     "# from numpy.savetxt\n5.0\n 0 \n5.120000000000000000e+02\n",
		"quoted.csv":     "\"5\"\n\"0\"\n\"512\"\n",
		"array.json":     "[\n5,\n0,\n512.0\n]\n",
		"rows.jsonl":     "{\"Length\": 5}\n{\"Length\": 0, \"score\": NaN}\n{\"Length\": 512.0}\n",
		"commas.csv":     "id, Length \n\"a,b\", 5\nb, 0\nc, 512.0\n",
		"semicolons.csv": "sep=;\nid;SEQ LEN;\na,b;5;\nb;0;\nc;512,0;\n;;\n",
		"title.csv":      "Lengths\n[draft] \"x\", 2024\n\nid,length\na,5\nb,0\nc,512\n",
		"lone.csv":       "Tokens\nlength\n5\n0\n512\n",
		"tabs.tsv":       "note\tid\tnum_tokens\n\t\t5\nx\t\t0\n\ty\t512\n",
	}
	wide := func(order binary.ByteOrder, mark string) func(string) string {
		return func(s string) string { return string(must(binary.Append(nil, order, utf16.Encode([]rune(mark+s))))) }
	}
	ways := map[string]func(string) string{
		"as it is":         func(s string) string { return s },
		"no last line end": strings.TrimSpace,
		"CRLF":             strings.NewReplacer("\n", "\r\n").Replace,
		"CR":               strings.NewReplacer("\n", "\r").Replace,
		"blank lines":      func(s string) string { return "\n" + strings.ReplaceAll(s, "\n", "\n\n  \n") },
		"byte-order mark":  func(s string) string { return source.BOM + s },
		"UTF-16":           wide(binary.LittleEndian, source.BOM),
		"UTF-16BE":         wide(binary.BigEndian, source.BOM),
	}
	var cases []fileCase
	for name, text := range texts {
		for way, save := range ways {
			cases = append(cases, fileCase{about: name + " " + way, name: name, data: save(text), want: []int32{5, 0, 512}})
		}
	}
	runCases(t, cases)
}

func TestColumns(t *testing.T) {
	const pair = `{"chosen_input_ids":[1,2,0],"chosen_attention_mask":[1,1,0],"rejected_input_ids":[1,2,3,4]}`
	const a = "a.jsonl"
	runCases(t, []fileCase{
		{about: "tokens beat a length", name: a, data: `{"length":9,"input_ids":[1,2]}`, want: []int32{2}},
		{about: "named", name: a, data: `{"length":9,"input_ids":[1,2]}`, opts: Options{Column: "LENGTH"}, want: []int32{9}},
		{about: "exact name first", name: a, data: `{"N":1,"n":2}`, opts: Options{Column: "n"}, want: []int32{2}},
		{about: "escaped key", name: a, data: `{"l\u00e4nge":3}`, opts: Options{Column: "länge"}, want: []int32{3}},
		{about: "only the top level", name: a, data: `{"meta":{"input_ids":[1]},"input_ids":[1,2]}`, want: []int32{2}},
		{about: "packed", name: a, data: `{"input_ids":[1,2,3],"seq_lengths":[1,2]}`, want: []int32{3}, warning: "packed already"},
		{about: "pair", name: a, data: pair, err: `:1: the tokens are in several columns: "chosen_input_ids", "rejected_input_ids"`},
		{about: "sum", name: a, data: pair, opts: Options{Column: "chosen_input_ids+rejected_input_ids"}, want: []int32{6}},
		{about: "sum too large", name: a, data: `{"a":2147483647,"b":1}`, opts: Options{Column: "a+b"}, err: ":1: length 2147483648 is above"},
		{about: "absent", name: a, data: `{"a":1,"b":2}`, opts: Options{Column: "c"}, err: `:1: no column "c" among "a", "b"`},
		{about: "absent later", name: a, data: "{\"ids\":[1]}\n{}", err: `:2: the row has no "ids"`},
		{about: "twice", name: "a.csv", data: "length,length\n1,2", err: `:1: column "length" appears twice`},
		{about: "twice later", name: a, data: "{\"ids\":[1]}\n{\"ids\":[1],\"ids\":[]}", err: `:2: column "ids" appears twice`},
		{about: "no columns", name: "a.txt", data: "1\n", opts: Options{Column: "n"}, err: `: no column "n": the rows are bare values`},
		{about: "all lengths in one row", name: a, data: `{"lengths":[5,9]}`, err: `:1: column "lengths" holds a list`},
		{about: "a token a row", name: a, data: `{"input_ids":5}`, err: `:1: column "input_ids" holds a single number`},
		{about: "identifiers", name: "a.csv", data: "ids,length\n1,9", err: `:2: column "ids" holds a single number`},
		{about: "untokenized", name: a, data: `{"text":"hello"}`, err: `:1: no column of token ids or lengths among "text"`},
		{about: "text", name: a, data: `{"text":"hello"}`, opts: Options{Column: "text"}, err: `:1: column "text" holds text, not token ids`},
		{about: "words", name: a, data: `{"tokens":["a"]}`, err: `:1: column "tokens" holds a list of strings`},
		{about: "chat", name: a, data: `{"m":[{"role":"user"}]}`, opts: Options{Column: "m"}, err: `:1: column "m" holds a list of records`},
		{about: "nested", name: a, data: `{"input_ids":[[1,2]]}`, err: `:1: column "input_ids" holds nested lists`},
		{about: "null", name: a, data: `{"input_ids":null}`, err: `:1: column "input_ids" holds null`},
	})
}

func TestPadding(t *testing.T) {
	const a = "a.jsonl"
	linesOf := func(n int, ids string) string { return strings.Repeat(`{"input_ids":`+ids+"}\n", n) }
	runCases(t, []fileCase{
		{about: "flags of any kind", name: a, data: `{"ids":[1,1,1,1,1,1],"attention_mask":[0.0,false,null,true,2,1e0]}`, want: []int32{3}},
		{about: "a mask in some rows", name: a, data: linesOf(1, "[1,2]") + `{"input_ids":[1,0],"attention_mask":[1,0]}`, want: []int32{2, 1}},
		{about: "stale mask", name: a, data: `{"input_ids":[1,2,3],"attention_mask":[1,1]}`, err: `:1: "input_ids" has 3 items but "attention_mask" has 2`},
		{about: "square mask", name: a, data: `{"input_ids":[1],"attention_mask":[[1]]}`, err: `:1: column "attention_mask" holds nested lists`},
		{about: "to a fixed size", name: a, data: linesOf(3, "[1,0]"), want: []int32{2, 2, 2}, warning: "a.jsonl: all 3 rows have 2 tokens"},
		{about: "batch by batch", name: a, data: linesOf(4, "[1,0]") + linesOf(3, "[1]"), want: []int32{2, 2, 2, 2, 1, 1, 1}, warning: "5 of 7 rows are as long"},
		{about: "equal but masked", name: a, data: strings.Repeat(`{"ids":[1],"attention_mask":[1]}`+"\n", 3), want: []int32{1, 1, 1}},
		{about: "equal stored lengths", name: "a.txt", data: "4\n4\n4", want: []int32{4, 4, 4}},
	})
}

func TestGroups(t *testing.T) {
	const a = "a.jsonl"
	byG := Options{GroupColumn: "g"}
	linesOf := func(values ...string) (text string) {
		for _, v := range values {
			text += `{"length":1,"g":` + v + "}\n"
		}
		return text
	}
	runCases(t, []fileCase{
		{
			about: "by value", name: a, data: linesOf(`"é"`, "7", `"\u00e9"`, "7.0", "-7"), opts: byG,
			want: []int32{1, 1, 1, 1, 1}, groups: []int32{0, 1, 0, 1, 2},
		},
		{
			about: "past the precision of floats", name: a, data: linesOf("9007199254740992", "9007199254740993"), opts: byG,
			want: []int32{1, 1}, groups: []int32{0, 1},
		},
		{about: "null", name: a, data: linesOf("1", "null"), opts: byG, err: `:2: group column "g" holds null`},
		{about: "fraction", name: a, data: linesOf("1.5"), opts: byG, err: `:1: group column "g" holds "1.5"`},
		{about: "no columns", name: "a.npy", data: string(npyOf("<i4", []int32{1})), opts: byG, err: `: no column "g"`},
	})
}

func TestBadText(t *testing.T) {
	nested := func(depth int) string {
		return `{"length":1,"x":` + strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) + "}"
	}
	runCases(t, []fileCase{
		{about: "empty", name: "a.txt", data: "\n\n", err: ": no rows"},
		{about: "empty array", name: "a.json", data: "[ ]", err: ": no rows"},
		{about: "header alone", name: "a.csv", data: "length\n", err: ": no rows"},
		{about: "negative", name: "a.txt", data: "-1", err: ":1: length -1 is negative"},
		{about: "fraction", name: "a.txt", data: "1\n2.5", err: ":2: length 2.5 is not a whole number"},
		{about: "largest", name: "a.txt", data: "2147483647", want: []int32{math.MaxInt32}},
		{about: "too large", name: "a.txt", data: "2147483648", err: ":1: length 2147483648 is above the limit"},
		{about: "thousands", name: "a.txt", data: "5\n1.000", err: `:2: "1.000" is ambiguous`},
		{about: "not a number", name: "a.txt", data: "5\nnan", err: ":2: length NaN is not a whole number"},
		{about: "several on a line", name: "a.txt", data: "5 6 7\n8", err: `: the first row, "5 6 7", is neither a header nor one length`},
		{about: "unknown header", name: "a.txt", data: "size\n5", err: `:1: no column of token ids or lengths among "size"`},
		{about: "a row like a header", name: "a.csv", data: "word,size\nlength,6\n12,2", err: `:1: no column of token ids or lengths among "word"`},
		{about: "pandas header", name: "a.csv", data: "0\n5\n", err: ": the first line, 0, may be a length or the name"},
		{about: "pandas header named", name: "a.csv", data: "0\n5\n", opts: Options{Column: "0"}, want: []int32{5}},
		{about: "pandas null", name: "a.csv", data: "length\n5\n\"\"\n6", err: `:3: column "length" holds null`},
		{about: "empty cells", name: "a.csv", data: "id,len\na,5\n,\nb,6", err: ":4: this row follows one of empty cells, on line 3"},
		{about: "total", name: "a.csv", data: "id,len\na,1\nb,2\nc,4\nTotal,7", want: []int32{1, 2, 4, 7}, warning: "the sum of the others"},
		{about: "unquoted list", name: "a.csv", data: "ids\n[1,2]", err: ":2: the header has 1 cells and this row has 2"},
		{about: "open quote", name: "a.csv", data: "len,text\n1,\"a\n2,b\n", err: ":2: invalid CSV"},
		{about: "cut list", name: "a.csv", data: "ids\n[1 2", err: `:2: the list in column "ids" is not closed`},
		{about: "hole in a list", name: "a.csv", data: "ids\n\"[1,,2]\"", err: `:2: the list in column "ids" holds ""`},
		{about: "abbreviated", name: "a.csv", data: "ids\n[0 1 ... 9]", err: `:2: the list in column "ids" is abbreviated`},
		{about: "NumPy words", name: "a.csv", data: "ids\n['a' 'b']", err: `:2: column "ids" holds a list of strings`},
		{about: "NumPy flags", name: "a.csv", data: "ids,attention_mask\n[7 8 0],[ True  True False]", want: []int32{2}},
		{about: "cut row", name: "a.jsonl", data: "{\"ids\":[1]}\n{\"ids\":[1,2", err: ":2: the JSON ends in the middle of a row"},
		{about: "joined rows", name: "a.jsonl", data: `{"ids":[1]}{"ids":[2]}`, err: ":1: the line goes on after its row"},
		{about: "joined files", name: "a.jsonl", data: source.BOM + "{\"ids\":[1]}\n" + source.BOM + "{\"ids\":[]}\n", want: []int32{1, 0}},
		{about: "hole", name: "a.jsonl", data: `{"ids":[1,,2]}`, err: `:1: invalid JSON: expected a value, found ",2]}"`},
		{about: "Python", name: "a.jsonl", data: `{'ids': [1]}`, err: ":1: invalid JSON: expected a key in double quotes"},
		{about: "deepest", name: "a.jsonl", data: nested(fault.MaxNesting), want: []int32{1}},
		{about: "too deep", name: "a.jsonl", data: nested(fault.MaxNesting + 1), err: ":1: JSON nested more than 1000 levels"},
		{about: "one bare list", name: "a.jsonl", data: "[5,6]\n", err: ": its only line may be one row's tokens"},
		{about: "a comment", name: "a.json", data: "// lengths\n[5]", err: `:1: invalid JSON: expected a value, found "// lengths"`},
		{about: "a quoted length", name: "a.jsonl", data: `{"length":"512"}`, want: []int32{512}},
		{about: "a formula's error", name: "a.csv", data: "length\n#REF!", err: `:2: "#REF!" is not a length`},
		{about: "last comma", name: "a.json", data: "[1,2,]", err: ": row 2: invalid JSON: expected a value"},
		{about: "two arrays", name: "a.json", data: "[1,2][3]", err: ": the file goes on after its JSON array"},
		{about: "mixed rows", name: "a.json", data: "[1,[2]]", err: ": row 1: some rows are lengths and some are lists"},
		{about: "strings", name: "a.json", data: `["a"]`, err: ": row 0: the row holds text"},
	})
}

func TestBinaryFiles(t *testing.T) {
	type nullable struct {
		Length *int32 `parquet:"length"`
	}
	type nested struct {
		IDs [][]int32 `parquet:"input_ids,list"`
	}
	type unannotated struct {
		A []int64 `parquet:"a"`
		B uint32  `parquet:"b"`
	}
	flags := []arrow.Field{
		{Name: "ids", Type: arrow.FixedSizeListOf(3, arrow.PrimitiveTypes.Int32), Nullable: true},
		{Name: "attention_mask", Type: arrow.ListOf(arrow.FixedWidthTypes.Boolean), Nullable: true},
	}
	stream := func(batches ...string) string { return string(arrowOf(false, flags, batches)) }
	const row = `[{"ids":[1,2,3],"attention_mask":[true,null,false]},{"ids":[1,2,3]}]`
	offsets := make([]int32, 30)
	for i := range offsets {
		offsets[i] = int32(10 * i)
	}
	flipped := parquetOf[sample](parquet.Compression(&parquet.Uncompressed))([]sample{{IDs: []int32{0x41414141}, Mask: []int32{1}}})

	runCases(t, []fileCase{
		{about: "null length", name: "a", data: string(parquetOf[nullable]()([]nullable{{new(int32(1))}, {}})), err: `: row 1: column "length" holds null`},
		{about: "nested", name: "a", data: string(parquetOf[nested]()([]nested{{[][]int32{{1, 2}}}})), err: `: row 0: column "input_ids" holds nested lists`},
		{about: "sum", name: "a", data: string(parquetOf[unannotated]()([]unannotated{{[]int64{1, 2}, 5}, {}})), opts: Options{Column: "a+b"}, want: []int32{7, 0}},
		{about: "unsigned", name: "a", data: string(parquetOf[unannotated]()([]unannotated{{B: 1 << 31}})), opts: Options{Column: "b"}, err: ": row 0: length 2147483648 is above"},
		{about: "checksum", name: "a", data: strings.ReplaceAll(string(flipped), "AAAA", "AAAB"), err: `: row 0: the file is damaged: a page fails its checksum`},
		{about: "null flags and masks", name: "a", data: stream(row, "[]", row), want: []int32{1, 3, 1, 3}},
		{about: "null list", name: "a", data: stream(row, "[{}]"), err: `: row 2: column "ids" holds null`},
		{about: "two streams", name: "a", data: stream(row) + stream(row), err: ": row 2: the file goes on after its Arrow stream"},
		{about: "offsets", name: "a", data: string(npyOf("<i4", offsets)), want: offsets, warning: "as offsets do"},
		{about: "matrix", name: "a", data: string(npyHeader("<i4", "(4, 8)")), err: ": the array has shape (4, 8)"},
		{about: "objects", name: "a", data: string(npyHeader("|O", "(4,)")), err: ": the array holds pickled Python objects"},
		{about: "booleans", name: "a", data: string(npyHeader("|b1", "(4,)")), err: `: the array's dtype "|b1"`},
		{about: "too many rows", name: "a", data: string(npyHeader("<i4", "(2147483648,)")), err: ": more than 2147483647"},
		{about: "two arrays", name: "a", data: strings.Repeat(string(npyOf("<i4", []int32{1})), 2), err: ": the file goes on after its 1 numbers"},
		{about: "wide", name: "a", data: string(npyOf("<i8", []int64{1, 1 << 32})), err: ": row 1: length 4294967296 is above"},
		{about: "narrow", name: "a", data: string(npyOf("|i1", []int8{1, -1})), err: ": row 1: length -1 is negative"},
		{about: "LFS", name: "a", data: "version https://git-lfs.github.com/spec/v1\n", err: ": this is a Git LFS pointer"},
		{about: "pickle", name: "a", data: "\x80\x04\x95\x05\x00", err: ": the format is not known"},
	})
}
