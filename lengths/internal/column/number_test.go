package column

import (
	"bytes"
	"encoding/json"
	"math"
	"testing"

	"github.com/lockstep/lockstep/lengths/internal/fault"
)

func FuzzParseNumber(f *testing.F) {
	for _, seed := range []string{"512", "512.0", "5.12e+02", "2147483648", "-0", "0.5", "0x10", "1_0"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		got, err := ParseNumber(text)
		var want *float64
		if json.Unmarshal(text, &want) != nil || want == nil || len(bytes.TrimSpace(text)) < len(text) {
			return
		}
		isLength := 0 <= *want && *want <= fault.MaxLength && *want == math.Floor(*want)
		if isLength != (err == nil) || isLength && float64(got) != *want {
			t.Fatalf("got %d, %v; want %v", got, err, *want)
		}
	})
}
