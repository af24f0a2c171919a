package json

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/oracle"
)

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
		if oracle.BeyondStrictJSON(text) {
			return
		}
		if valid != json.Valid(text) {
			t.Fatalf("valid is %v (%v), unlike encoding/json", valid, err)
		}
		if want, ok := oracle.StrictTally(text); ok != (valid && v.Content == column.List) || ok && v.Tally != want {
			t.Fatalf("got %s %+v, want %+v, %v", v.Content, v.Tally, want, ok)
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
		if !isArray(items) || oracle.BeyondStrictJSON(items) {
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
