package csv

import (
	"bytes"
	"testing"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/oracle"
)

// A list in a cell counts the same with commas and, as NumPy writes it, without.
func FuzzParseList(f *testing.F) {
	f.Add([]byte("[1, 0, -100, 0.0]"))
	f.Fuzz(func(t *testing.T, text []byte) {
		want, ok := oracle.StrictTally(text)
		if text = bytes.TrimSpace(text); !ok || bytes.ContainsAny(text, "eEn") {
			_, _ = parseValue("ids", text, false) // must not panic
			return
		}
		for _, cell := range [][]byte{text, bytes.ReplaceAll(text, []byte(","), []byte("\n "))} {
			if v, err := parseValue("ids", cell, false); err != nil || v.Content != column.List || v.Tally != want {
				t.Fatalf("%q: got %s %+v, %v; want %+v", cell, v.Content, v.Tally, err, want)
			}
		}
	})
}
