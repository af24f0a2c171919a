package units

import "testing"

func TestSize(t *testing.T) {
	const refused = -1
	for text, want := range map[string]Size{
		"4096": 4096, "010": 10, "12B": 12, "34.0": 34, "2e+09": 2e9, "500MB": 500e6, "2GiB": 2 << 30,
		"2Gi": 2 << 30, "1.5 kib": 1536, "0.1KiB": 102, "1.001kB": 1001, "1TB": 1e12,
		"": refused, "2G": refused, "-1": refused, "1,5GB": refused, "0x10": refused, "1e19": refused, "GB": refused,
	} {
		got := Size(refused)
		if err := got.Set(text); got != want || (err != nil) != (want == refused) {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
}

func FuzzSize(f *testing.F) {
	f.Add("1.5GiB")
	f.Add("9e18")
	f.Fuzz(func(t *testing.T, text string) {
		var size, again Size
		if size.Set(text) == nil && (size < 0 || again.Set(size.String()) != nil || again != size) {
			t.Errorf("%q gives %d, and that gives %d", text, size, again)
		}
	})
}

func TestRate(t *testing.T) {
	const refused = -1
	for text, want := range map[string]Rate{
		"7GB": 7e9, "7GB/s": 7e9, "1kB": 1000, "2GiB/s": 2 << 30, "400Gbps": 50e9, "400 Gbit/s": 50e9, "400Gb/s": 50e9,
		"400Gb": refused, "7gb": refused, "7G": refused, "fast": refused,
	} {
		got := Rate(refused)
		if err := got.Set(text); got != want || (err != nil) != (want == refused) {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
}

func FuzzRate(f *testing.F) {
	f.Add("400Gbps")
	f.Add("1.5GiB/s")
	f.Fuzz(func(t *testing.T, text string) {
		var rate, again Rate
		if rate.Set(text) == nil && (rate < 0 || again.Set(rate.String()) != nil || again != rate) {
			t.Errorf("%q gives %d, and that gives %d", text, rate, again)
		}
	})
}
