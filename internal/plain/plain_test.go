package plain

import "testing"

func TestLine(t *testing.T) {
	for text, want := range map[string]string{
		"données\t日本 \"a\\b\"":    "données\t日本 \"a\\b\"",
		"a\nhint: b\r":            `a\nhint: b\r`,
		"\x1b[2J\u009b\x9b\u202e": `\x1b[2J\u009b\x9b\u202e`,
	} {
		if got := Line(text); got != want {
			t.Errorf("Line(%q) = %q, want %q", text, got, want)
		}
	}
}
