// Package plain keeps users' text from acting on a terminal.
package plain

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Line returns text with its control characters written as escapes, so that it can neither begin
// a line of its own, nor move the cursor, nor reverse what follows it.
func Line(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		character := text[:size]
		invalid := r == utf8.RuneError && size == 1
		if invalid || r != '\t' && unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			character = strings.Trim(strconv.QuoteToASCII(character), `"`)
		}
		b.WriteString(character)
		text = text[size:]
	}
	return b.String()
}
