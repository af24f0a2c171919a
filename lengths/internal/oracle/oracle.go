// Package oracle counts with encoding/json, for tests to compare the scanner with.
package oracle

import (
	"bytes"
	"encoding/json"
	"math/big"
	"strings"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// BeyondStrictJSON reports whether text may use what the scanner allows on purpose, or
// pass the limit that it sets.
func BeyondStrictJSON(text []byte) bool {
	return bytes.Contains(text, []byte("NaN")) || bytes.Contains(text, []byte("Infinity")) || len(text) > 2*fault.MaxNesting
}

// StrictTally counts a flat list with encoding/json.
func StrictTally(text []byte) (t column.Tally, ok bool) {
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
			t.Zeros++
		}
	}
	t.Items = len(items)
	return t, true
}
