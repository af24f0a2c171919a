package label

import (
	"io"
	"strings"
	"testing"
)

// labelled writes text in pieces of a size.
func labelled(t *testing.T, text string, size int) string {
	var (
		got strings.Builder
		out Output
	)
	w := out.Writer(&got, "n")
	for ; text != ""; text = text[min(size, len(text)):] {
		if _, err := io.WriteString(w, text[:min(size, len(text))]); err != nil {
			t.Fatal(err)
		}
	}
	if err := out.Flush(); err != nil {
		t.Fatal(err)
	}
	return got.String()
}

func TestLines(t *testing.T) {
	long := strings.Repeat("x", maxLine)
	for text, want := range map[string]string{
		"":               "",
		"a\n\nb":         "[n] a\n[n] \n[n] b\n",
		"a\r\nb\r\n":     "[n] a\n[n] b\n",
		"\r10%\r20%\n":   "[n] 10%\n[n] 20%\n",
		long + "\n":      "[n] " + long + "\n",
		long + "y\n\n\r": "[n] " + long + "\n[n] y\n[n] \n",
	} {
		for _, size := range []int{1, 3, 1 << 20} {
			if got := labelled(t, text, size); got != want {
				t.Errorf("%.20q in pieces of %d: got %.40q", text, size, got)
			}
		}
	}
}

func TestLinesNeverMix(t *testing.T) {
	var (
		got strings.Builder
		out Output
	)
	a, b := out.Writer(&got, "a"), out.Writer(&got, "b")
	for i, text := range []string{"one ", "two ", "three\n", "four\n"} {
		if _, err := io.WriteString([]io.Writer{a, b}[i%2], text); err != nil {
			t.Fatal(err)
		}
	}
	if got.String() != "[a] one three\n[b] two four\n" {
		t.Errorf("got %q", got.String())
	}
}

func FuzzLines(f *testing.F) {
	f.Add("a\r\n\nb\rc", uint8(1))
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		got := labelled(t, text, int(size)+1)
		if whole := labelled(t, text, len(text)); got != whole {
			t.Fatalf("got %q in pieces and %q at once", got, whole)
		}
		var kept string
		for line := range strings.Lines(got) {
			kept += strings.TrimSuffix(strings.TrimPrefix(line, "[n] "), "\n")
		}
		if kept != strings.NewReplacer("\r", "", "\n", "").Replace(text) {
			t.Fatalf("%q became %q", text, got)
		}
	})
}
