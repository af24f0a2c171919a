package column

import (
	"bytes"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"sync"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// ToLength checks that a stored number is a length.
func ToLength[T int64 | uint64 | float64](v T) (int32, error) {
	switch {
	case v < 0:
		return 0, hint.With(fmt.Errorf("length %v is negative", v),
			"correct or remove the row, and check that these are lengths")
	case v > fault.MaxLength:
		return 0, hint.With(fmt.Errorf("length %v is above the limit of %d", v, fault.MaxLength),
			"check that these are lengths in tokens")
	case float64(v) != math.Trunc(float64(v)):
		return 0, hint.With(fmt.Errorf("length %v is not a whole number", v),
			"write lengths as whole numbers of tokens, with no thousands separator")
	}
	return int32(v), nil
}

// SmallInteger parses up to nine bare digits, which is nearly every length.
func SmallInteger(text []byte) (n int32, ok bool) {
	for _, c := range text {
		if !IsDigit(c) {
			return 0, false
		}
		n = 10*n + int32(c-'0')
	}
	return n, len(text) > 0 && len(text) <= 9
}

// IsDigit reports whether c is an ASCII digit.
func IsDigit(c byte) bool { return c-'0' < 10 }

// ParseNumber parses a length as programs write it: 512, 512.0 or 5.12e+02.
func ParseNumber(text []byte) (int32, error) {
	if n, ok := SmallInteger(text); ok {
		return n, nil
	}
	if n, err := strconv.ParseInt(string(text), 10, 64); err == nil {
		return ToLength(n)
	}
	v, err := strconv.ParseFloat(string(text), 64)
	if err != nil || bytes.ContainsAny(text, "xX_") {
		return 0, hint.With(fmt.Errorf("%s is not a length", fault.Excerpt(text)),
			"write one whole number of tokens for each row")
	}
	return ToLength(v)
}

// thousands matches 1.000 and 1,024, which are whole in one locale and fractions in another.
var thousands = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^[1-9]\d{0,2}([.,]\d{3})+$`)
})

// ParseCell parses a length that a person or a spreadsheet may have written, so that it
// can also be in quotes or have a decimal comma.
func ParseCell(text []byte) (int32, error) {
	if n, ok := SmallInteger(text); ok {
		return n, nil
	}
	text = bytes.Trim(bytes.TrimSpace(text), `"`)
	if thousands().Match(text) {
		return 0, hint.With(fmt.Errorf("%s is ambiguous: it has a thousands separator or decimals", fault.Excerpt(text)),
			"write lengths as bare digits, or if these are columns, add a header line that names them")
	}
	if whole, decimals, ok := bytes.Cut(text, []byte(",")); ok && (string(decimals) == "0" || string(decimals) == "00") {
		text = whole
	}
	return ParseNumber(text)
}

// IsNumber reports whether text is one number, whether or not it is a length.
func IsNumber(text []byte) bool {
	text = bytes.Trim(bytes.TrimSpace(text), `"`)
	_, err := strconv.ParseFloat(string(bytes.Replace(text, []byte(","), []byte("."), 1)), 64)
	return err == nil && bytes.ContainsAny(text, "0123456789") // "inf" and "nan" are words
}
