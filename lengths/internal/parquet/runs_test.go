package parquet

import (
	"slices"
	"testing"

	"github.com/parquet-go/parquet-go/encoding/rle"
)

// runs decodes what parquet-go encodes, however many values are taken or skipped at a time.
func FuzzRuns(f *testing.F) {
	f.Add([]byte("aaaaaaaaaaaaaaaaaaaaaaaabcdddddefggghhhhhhhhhhhhhhhhhhhhhhhhhi"), uint8(0), uint8(5))
	f.Add([]byte("abbbcddddddeeeffffgabbbcddddddeeeffffg"), uint8(12), uint8(200))
	f.Fuzz(func(t *testing.T, seeds []byte, width, most uint8) {
		width = 1 + width%31
		var want, got []int32
		for _, b := range seeds {
			want = append(want, int32(uint32(b)*0x9e3779b1&(1<<width-1)))
		}
		encoded, err := (&rle.Encoding{BitWidth: int(width)}).EncodeInt32(nil, want)
		if err != nil {
			t.Fatal(err)
		}
		r := newRuns(encoded, int(width))
		for len(got) < len(want) {
			value, n := r.take(min(1+int(most), len(want)-len(got)))
			got = append(got, slices.Repeat([]int32{int32(value)}, n)...)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}

		r = newRuns(encoded, int(width))
		for i := int(most); i < len(want); i += int(most) + 1 {
			ok := r.skip(int(most))
			if value, _ := r.take(1); !ok || int32(value) != want[i] {
				t.Fatalf("got %d, %v after skipping to %d of %v", value, ok, i, want)
			}
		}
	})
}
