package lengths

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"math/big"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go/encoding/rle"

	"github.com/lockstep/lockstep/internal/hint"
)

func readBytes(t *testing.T, data []byte, opts Options) (*Table, error) {
	opts.Stdin = bytes.NewReader(data)
	return Read(t.Context(), []string{"-"}, opts)
}

// beyondStrictJSON reports whether text may use what the scanner allows on purpose, or
// pass the limit that it sets.
func beyondStrictJSON(text []byte) bool {
	return bytes.Contains(text, []byte("NaN")) || bytes.Contains(text, []byte("Infinity")) || len(text) > 2*maxNesting
}

// strictTally counts a flat list with encoding/json.
func strictTally(text []byte) (t tally, ok bool) {
	var items []json.RawMessage
	if json.Unmarshal(text, &items) != nil || items == nil {
		return t, false
	}
	for _, item := range items {
		if strings.ContainsRune(`"[{`, rune(item[0])) {
			return t, false
		}
		mantissa, _, _ := strings.Cut(strings.ToLower(string(item)), "e")
		if v, isNumber := new(big.Rat).SetString(mantissa); isNumber && v.Sign() == 0 || item[0] == 'n' || item[0] == 'f' {
			t.zeros++
		}
	}
	t.items = len(items)
	return t, true
}

func FuzzScanner(f *testing.F) {
	for _, seed := range []string{
		`[1, 0, -100, 20,0,0,-0, 300000000000, 0, 1]`, `[1,2,3,4,5,6,07,8,9,10,11]`, `[1,2,3,4,,5,6,7,8,9]`,
		`[1,2,3,4,- 5,--6,7-8,9]`, `[1, 2, 3 4, 5, 6, 7]`, `[0.0,0e5,1E-2,true,false,null]`, "[1,2,3,\xb4,5,6,7,8]",
		`{"a":"some plain text\n\u00e9\"","b":[[],{}]}`, "\"a control \x1f in a string\"", `"\u12g4"`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		s := scanner{text: text}
		v, err := s.value(0)
		valid := err == nil && s.atEnd()
		if beyondStrictJSON(text) {
			return
		}
		if valid != json.Valid(text) {
			t.Fatalf("valid is %v (%v), unlike encoding/json", valid, err)
		}
		if want, ok := strictTally(text); ok != (valid && v.content == aList) || ok && v.tally != want {
			t.Fatalf("got %s %+v, want %+v, %v", v.content, v.tally, want, ok)
		}
	})
}

// Wherever the buffer ends, an array is cut only between its items.
func FuzzWholeItems(f *testing.F) {
	f.Add([]byte(`{"a":"],\\","b":[1,{"c":2}]}, "\",a long string, with commas" ,[3,4],5`), 30)
	f.Fuzz(func(t *testing.T, items []byte, size int) {
		isArray := func(items []byte) bool { return json.Valid(slices.Concat([]byte("["), items, []byte("]"))) }
		size = min(max(size, 0), len(items))
		got := wholeItems(items[:size])
		if !isArray(items) || beyondStrictJSON(items) {
			return
		}
		want := size
		for want > 0 && (items[want-1] != ',' || !isArray(items[:want-1])) {
			want--
		}
		if got != want {
			t.Fatalf("cut at %d, want %d", got, want)
		}
	})
}

// Whatever is read as JSON Lines has the rows that encoding/json finds.
func FuzzJSONLines(f *testing.F) {
	f.Add(jsonLines(someSamples(3, 9)))
	f.Add([]byte("{\"input_ids\":[1,null]}\r\n\n{\"attention_mask\":null,\"input\\u005fids\":[]}"))
	f.Fuzz(func(t *testing.T, rest []byte) {
		text := append([]byte(`{"input_ids":[],"attention_mask":[]}`+"\n"), rest...)
		table, err := readBytes(t, text, Options{})
		if err != nil || beyondStrictJSON(text) {
			return
		}
		var want []int32
		for line := range bytes.Lines(text) {
			if line = bytes.Trim(line, blanks+bom+dosEnd); len(line) == 0 {
				continue
			}
			var row map[string]json.RawMessage
			check(json.Unmarshal(line, &row))
			ids, ok := strictTally(row["input_ids"])
			if !ok {
				t.Fatalf("read %q, which has no tokens", line)
			}
			mask, _ := strictTally(row["attention_mask"])
			want = append(want, int32(ids.items-mask.zeros))
		}
		wantLengths(t, table, nil, want...)
	})
}

// A list in a cell counts the same with commas and, as NumPy writes it, without.
func FuzzParseList(f *testing.F) {
	f.Add([]byte("[1, 0, -100, 0.0]"))
	f.Fuzz(func(t *testing.T, text []byte) {
		want, ok := strictTally(text)
		if text = bytes.TrimSpace(text); !ok || bytes.ContainsAny(text, "eEn") {
			_, _ = parseValue("ids", text, false) // must not panic
			return
		}
		for _, cell := range [][]byte{text, bytes.ReplaceAll(text, []byte(","), []byte("\n "))} {
			if v, err := parseValue("ids", cell, false); err != nil || v.content != aList || v.tally != want {
				t.Fatalf("%q: got %s %+v, %v; want %+v", cell, v.content, v.tally, err, want)
			}
		}
	})
}

func FuzzParseNumber(f *testing.F) {
	for _, seed := range []string{"512", "512.0", "5.12e+02", "2147483648", "-0", "0.5", "0x10", "1_0"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		got, err := parseNumber(text)
		var want *float64
		if json.Unmarshal(text, &want) != nil || want == nil || len(bytes.TrimSpace(text)) < len(text) {
			return
		}
		isLength := 0 <= *want && *want <= maxLength && *want == math.Floor(*want)
		if isLength != (err == nil) || isLength && float64(got) != *want {
			t.Fatalf("got %d, %v; want %v", got, err, *want)
		}
	})
}

// runs decodes what parquet-go encodes, however many values are taken at a time.
func FuzzRuns(f *testing.F) {
	f.Add([]byte("aaaaaaaaaaaaaaaaaaaaaaaabcdddddefggghhhhhhhhhhhhhhhhhhhhhhhhhi"), uint8(0), uint8(5))
	f.Add([]byte("abbbcddddddeeeffffgabbbcddddddeeeffffg"), uint8(12), uint8(200))
	f.Fuzz(func(t *testing.T, seeds []byte, width, most uint8) {
		width = 1 + width%31
		var want, got []int32
		for _, b := range seeds {
			want = append(want, int32(uint32(b)*0x9e3779b1&(1<<width-1)))
		}
		r := newRuns(must((&rle.Encoding{BitWidth: int(width)}).EncodeInt32(nil, want)), int(width))
		for len(got) < len(want) {
			value, n := r.take(min(1+int(most), len(want)-len(got)))
			got = append(got, slices.Repeat([]int32{int32(value)}, n)...)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func FuzzZeros(f *testing.F) {
	f.Add(binary.LittleEndian.AppendUint64([]byte("\x00\x00\x80\x00\x00\x01\xff\xff\x00\x00\x00\x00"), 1<<63))
	f.Fuzz(func(t *testing.T, raw []byte) {
		for _, size := range []int{1, 2, 4, 8} {
			whole, want := raw[:len(raw)/size*size], 0
			for number := range slices.Chunk(whole, size) {
				if slices.Max(number) == 0 {
					want++
				}
			}
			if got := (dtype{kind: 'i', size: size}).zeros(whole); got != want {
				t.Fatalf("got %d zeros of %d bytes, want %d", got, size, want)
			}
		}
	})
}

// fuzzFormat damages files of one format. Each must give a sound table, or an error that
// names the file and a fix.
func fuzzFormat(f *testing.F, endings ...string) {
	for _, fixture := range allFixtures {
		if slices.Contains(endings, extension(fixture.name)) {
			f.Add(fixture.encode(someSamples(5, 9)), true)
			f.Add(fixture.encode(someSamples(1, 9)), false)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte, grouped bool) {
		var opts Options
		if grouped {
			opts.GroupColumn = "prompt"
		}
		table, err := readBytes(t, data, opts)
		switch {
		case err != nil:
			if !strings.HasPrefix(err.Error(), "standard input:") || hint.Of(err) == "" {
				t.Fatalf("error %q lacks the file or a fix", err)
			}
		case slices.Min(table.Lengths) < 0, grouped && len(table.Groups) != len(table.Lengths):
			t.Fatalf("got lengths %v in groups %v", table.Lengths, table.Groups)
		}
	})
}

func FuzzParquet(f *testing.F) { fuzzFormat(f, ".parquet") }
func FuzzArrow(f *testing.F)   { fuzzFormat(f, ".arrow") }
func FuzzPacked(f *testing.F)  { fuzzFormat(f, ".npy", ".idx") }
func FuzzText(f *testing.F)    { fuzzFormat(f, ".csv", ".tsv", ".txt", ".json", ".jsonl") }
