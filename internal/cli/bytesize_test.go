package cli

import "testing"

func TestByteSize(t *testing.T) {
	const refused = -1
	for text, want := range map[string]byteSize{
		"4096": 4096, "010": 10, "12B": 12, "34.0": 34, "2e+09": 2e9, "500MB": 500e6, "2GiB": 2 << 30,
		"2Gi": 2 << 30, "1.5 kib": 1536, "0.1KiB": 102, "1.001kB": 1001, "1TB": 1e12,
		"": refused, "2G": refused, "-1": refused, "1,5GB": refused, "0x10": refused, "1e19": refused, "GB": refused,
	} {
		got := byteSize(refused)
		if err := got.Set(text); got != want || (err != nil) != (want == refused) {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
}

func FuzzByteSize(f *testing.F) {
	f.Add("1.5GiB")
	f.Add("9e18")
	f.Fuzz(func(t *testing.T, text string) {
		var size, again byteSize
		if size.Set(text) == nil && (size < 0 || again.Set(size.String()) != nil || again != size) {
			t.Errorf("%q gives %d, and that gives %d", text, size, again)
		}
	})
}
