package csv

import (
	"bytes"
	"encoding/json"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/oracle"
)

// A list in a cell counts and decodes the same with commas and, as NumPy writes it, without.
func FuzzParseList(f *testing.F) {
	f.Add([]byte("[1, 0, -100, 0.0]"))
	f.Fuzz(func(t *testing.T, text []byte) {
		want, ok := oracle.StrictTally(text)
		if text = bytes.TrimSpace(text); !ok || bytes.ContainsAny(text, "eEn") {
			_, _ = parseValue("ids", text, false) // must not panic
			return
		}
		for _, cell := range [][]byte{text, bytes.ReplaceAll(text, []byte(","), []byte("\n "))} {
			v, err := parseValue("ids", cell, false)
			if err != nil || v.Content != column.List || v.Tally != want {
				t.Fatalf("%q: got %s %+v, %v; want %+v", cell, v.Content, v.Tally, err, want)
			}
			var numbers []float64
			if items := column.AppendItems(nil, v.Text); json.Unmarshal(text, &numbers) == nil && !slices.Equal(items, numbers) {
				t.Fatalf("%q: got the items %v", cell, items)
			}
		}
	})
}
