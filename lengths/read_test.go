package lengths

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/internal/hint"
)

func TestMain(m *testing.M) {
	check(flag.Set("rapid.seed", "1")) // a default: the command line is parsed later
	check(flag.Set("rapid.nofailfile", "true"))
	os.Exit(m.Run())
}

// someSamples returns rows of varied lengths and padding, in groups of three.
func someSamples(rows, longest int) []sample {
	samples := make([]sample, rows)
	for i := range samples {
		samples[i] = newSample((i*i*31+5)%(longest+1), i%2, i%3, i/3)
	}
	return samples
}

func wantLengths(t *testing.T, table *Table, err error, want ...int32) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	if !slices.Equal(table.Lengths, want) {
		t.Fatalf("got %d lengths %.200s, want %d: %.200s", len(table.Lengths), fmt.Sprint(table.Lengths), len(want), fmt.Sprint(want))
	}
}

// wantError checks the start of an error, and that it comes with a fix.
func wantError(t *testing.T, err error, start string) {
	t.Helper()
	if err == nil || !strings.HasPrefix(err.Error(), start) || hint.Of(err) == "" {
		t.Fatalf("got error %v with hint %q, want %q and a hint", err, hint.Of(err), start)
	}
}

// The same rows, dealt to any files of any formats, give the same lengths and groups.
func TestFormatsAgree(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		opts := Options{GroupColumn: rapid.SampledFrom([]string{"", "prompt", "pair"}).Draw(rt, "group column")}
		fixtures := tableFixtures
		if opts.GroupColumn == "" {
			fixtures = allFixtures
		}
		var paths []string
		var lengths, groups []int32
		numbers := map[int]int32{}
		for i := range rapid.IntRange(1, 4).Draw(rt, "files") {
			var samples []sample
			for _, n := range rapid.SliceOfN(rapid.SliceOfN(rapid.IntRange(0, 70), 4, 4), 1, 30).Draw(rt, "rows") {
				samples = append(samples, newSample(n[0], n[1], n[2], n[3]))
				if _, ok := numbers[n[3]]; !ok {
					numbers[n[3]] = int32(len(numbers))
				}
				if opts.GroupColumn != "" {
					groups = append(groups, numbers[n[3]])
				}
			}
			f := rapid.SampledFrom(fixtures).Draw(rt, "format")
			paths = append(paths, write(dir, fmt.Sprint(i, f.name), f.encode(samples)))
			lengths = append(lengths, lengthsOf(samples)...)
		}
		table, err := Read(t.Context(), paths, opts)
		if err != nil {
			rt.Fatal(err)
		}
		if !slices.Equal(table.Lengths, lengths) || !slices.Equal(table.Groups, groups) || !slices.Equal(table.Files, paths) {
			rt.Fatalf("got %v in groups %v from %v, want %v in %v", table.Lengths, table.Groups, table.Files, lengths, groups)
		}
	})
}

func TestEveryFormatThroughAPipe(t *testing.T) {
	samples := someSamples(20, 50)
	for _, f := range allFixtures {
		t.Run(f.name, func(t *testing.T) {
			data := f.encode(samples)
			table, err := Read(t.Context(), []string{"-"}, Options{Stdin: iotest.HalfReader(bytes.NewReader(data))})
			wantLengths(t, table, err, lengthsOf(samples)...)
			if !strings.Contains(f.name, ".jsonl.") {
				table, err = Read(t.Context(), []string{"-"}, Options{Stdin: bytes.NewReader(gzipped(data))})
				wantLengths(t, table, err, lengthsOf(samples)...)
			}
		})
	}
}

// Formats that mark their end, or state their size, notice a cut at any byte.
func TestCutFilesAreRefused(t *testing.T) {
	for _, f := range allFixtures {
		if slices.Contains([]string{"data.jsonl", "data.csv", "numpy.tsv", "lengths.txt"}, f.name) {
			continue
		}
		t.Run(f.name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			data := f.encode(someSamples(4, 6))
			write(".", f.name, data)
			for size := len(data) - 1; size >= 0; size -= 1 + size%7 {
				check(os.Truncate(f.name, int64(size)))
				_, err := Read(t.Context(), []string{f.name}, Options{})
				wantError(t, err, f.name+":")
			}
		})
	}
}

// Damage to a count or a kind must not drop or add rows. Damage to a value can go unseen.
func TestDamageKeepsTheNumberOfRows(t *testing.T) {
	const rows = 4
	for _, f := range allFixtures {
		if !slices.Contains([]string{"v1.parquet", "stream.arrow", "int64.npy"}, f.name) {
			continue
		}
		data := f.encode(someSamples(rows, 6))
		for i, sound := range data {
			for _, data[i] = range []byte{sound ^ 1, 0} {
				if table, err := readBytes(t, data, Options{}); err == nil && len(table.Lengths) != rows {
					t.Errorf("%s has %d rows with byte %d set to %d, want %d or an error", f.name, len(table.Lengths), i, data[i], rows)
				}
			}
			data[i] = sound
		}
	}
}

// These files span many blocks. Each has a blank line after every seventh row.
func TestManyBlocks(t *testing.T) {
	const rows = 150_000
	for _, test := range []struct{ name, head, row, tail, bad string }{
		{"a.txt", "", "%9d\n", "", "-1\n"},
		{"a.jsonl", "\n", `{"length":%d}` + "\n", "", `{"length":-1}` + "\n"},
		{"a.csv", "title\nid,length\n", "x,%d\n", "", "x,-1\n"},
		{"a.json", "[", `{"a":"],\"","length":%d},`, `{"length":0}]`, `{"length":-1},`},
	} {
		t.Run(test.name, func(t *testing.T) {
			want := make([]int32, rows)
			lines := make([]string, rows)
			for i := range rows {
				want[i], lines[i] = int32(i), fmt.Sprintf(test.row, i)
				if i%7 == 6 {
					lines[i] += "\n"
				}
			}
			place := func(row int) string {
				return fmt.Sprintf("%s:%d", test.name, strings.Count(test.head, "\n")+row+row/7+1)
			}
			if test.tail != "" {
				want = append(want, 0)
				place = func(row int) string { return fmt.Sprintf("%s: row %d", test.name, row) }
			}
			table, err := readData(t, test.name, test.head+strings.Join(lines, "")+test.tail, Options{})
			wantLengths(t, table, err, want...)
			for _, row := range []int{0, 6, 7, 65_535, 65_536, 100_000, rows - 1} {
				if got := table.Locate(row); got != place(row) {
					t.Errorf("row %d is at %s, want %s", row, got, place(row))
				}
			}

			lines[90_000], lines[140_000] = test.bad, test.bad
			for _, threads := range []int{1, 8} {
				before := runtime.GOMAXPROCS(threads)
				_, err = readData(t, test.name, test.head+strings.Join(lines, "")+test.tail, Options{})
				runtime.GOMAXPROCS(before)
				wantError(t, err, place(90_000)+": length -1 is negative")
			}
		})
	}
}

func TestLargeNpyIsReadInPlace(t *testing.T) {
	want := make([]int32, 2_500_000)
	for i := range want {
		want[i] = int32(i)
	}
	path := write(t.TempDir(), "a.npy", npyOf("<i4", want))
	table, err := Read(t.Context(), []string{path}, Options{})
	wantLengths(t, table, err, want...)

	if joined := join([][]int32{want[:5], want[5:5], want[5:9]}, 9); &joined[0] != &want[0] {
		t.Error("join copied parts that lie end to end")
	}

	want[2_200_000] = -3
	_, err = readData(t, "a.npy", npyOf("<i4", want), Options{})
	wantError(t, err, "a.npy: row 2200000: length -3 is negative")
}

func TestRowsLongerThanAPiece(t *testing.T) {
	long := "[" + strings.Repeat("12345, ", 300_000) + "1]"
	for name, text := range map[string]string{
		"a.jsonl":     `{"ids":[1]}` + "\n" + `{"ids":` + long + "}\n" + `{"ids":[1,2]}`,
		"a.json":      "[[1]," + long + ",[1,2]]",
		"a.csv":       "ids\n[1]\n\"" + long + "\"\n[1 2]",
		"lists.jsonl": "[1]\n" + long + "\n[1,2]",
	} {
		t.Run(name, func(t *testing.T) {
			table, err := readData(t, name, text, Options{})
			wantLengths(t, table, err, 1, 300_001, 2)
		})
	}
	table, err := readData(t, "first.jsonl", long+"\n[1]", Options{})
	wantLengths(t, table, err, 300_001, 1)
}

// endless repeats a byte for ever.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	return copy(p, bytes.Repeat([]byte{byte(e)}, min(len(p), 1<<20))), nil
}

func TestEndlessRowIsRefused(t *testing.T) {
	_, err := Read(t.Context(), []string{"-"}, Options{Stdin: io.MultiReader(strings.NewReader("5\n6\n"), endless('7'))})
	wantError(t, err, "standard input:3: a row of more than 256 MiB")
}

func TestCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	opts := Options{Stdin: endless('\n'), Progress: func(done, _ int64) {
		if done > 1<<20 {
			cancel()
		}
	}}
	if _, err := Read(ctx, []string{"-"}, opts); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v, want %v", err, context.Canceled)
	}
}

func TestTheFirstFileWithAFaultIsReported(t *testing.T) {
	t.Chdir(t.TempDir())
	slow := write(".", "slow.txt", strings.Repeat("1\n", 500_000)+"x\n")
	_, err := Read(t.Context(), []string{write(".", "good.txt", "1"), slow, write(".", "quick.txt", "-1")}, Options{})
	wantError(t, err, `slow.txt:500001: "x" is not a length`)
}

func TestLocateAcrossFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	paths := []string{
		write(".", "a.csv", "text,length\n\"two\nlines\",1\nx,2\n"),
		write(".", "empty.txt", ""),
		write(".", "b.parquet", parquetOf[sample]()(someSamples(2, 5))),
		"-",
	}
	table := must(Read(t.Context(), paths, Options{Stdin: strings.NewReader("# a comment\n\n3\n")}))
	for row, want := range []string{"a.csv:2", "a.csv:4", "b.parquet: row 0", "b.parquet: row 1", "standard input:3", "row 5"} {
		if got := table.Locate(row); got != want {
			t.Errorf("row %d is at %q, want %q", row, got, want)
		}
	}
	if want := []string{"empty.txt: no rows"}; !slices.Equal(table.Warnings, want) {
		t.Errorf("got warnings %q, want %q", table.Warnings, want)
	}
}

func TestProgressRisesToTheTotal(t *testing.T) {
	dir := t.TempDir()
	var paths []string
	var size, last int64
	for _, f := range allFixtures {
		data := f.encode(someSamples(30, 50))
		paths, size = append(paths, write(dir, f.name, data)), size+int64(len(data))
	}
	must(Read(t.Context(), paths, Options{Progress: func(done, total int64) {
		if done < last || total != size {
			t.Errorf("progress went from %d to %d of %d, in %d bytes", last, done, total, size)
		}
		last = done
	}}))
	if last != size {
		t.Errorf("progress ended at %d of %d", last, size)
	}
}

func BenchmarkRead(b *testing.B) {
	samples := someSamples(5000, 2000)
	for _, f := range tableFixtures {
		b.Run(f.name, func(b *testing.B) { benchmarkRead(b, f.name, f.encode(samples)) })
	}
	lengths := slices.Repeat(lengthsOf(samples), 2000)
	b.Run("int32.npy", func(b *testing.B) { benchmarkRead(b, "a.npy", npyOf("<i4", lengths)) })
	b.Run("int64.npy", func(b *testing.B) { benchmarkRead(b, "a.npy", npyOf("<i8", converted[int64](lengths))) })
	b.Run("lengths.txt", func(b *testing.B) { benchmarkRead(b, "a.txt", bytes.Repeat([]byte("512\n"), len(lengths))) })
}

func benchmarkRead(b *testing.B, name string, data []byte) {
	paths := []string{write(b.TempDir(), name, data)}
	b.SetBytes(int64(len(data)))
	b.ReportAllocs()
	for b.Loop() {
		must(Read(b.Context(), paths, Options{}))
	}
}

// The hub's cache is a directory of links to blobs.
func TestLinksToFilesAreFollowed(t *testing.T) {
	t.Chdir(t.TempDir())
	write(".", "blobs/1", "5\n")
	write(".", "snapshot/README.md", "")
	check(os.Symlink("../blobs/1", "snapshot/train.txt"))
	for _, path := range []string{"snapshot", "snapshot/**"} {
		table, err := Read(t.Context(), []string{path}, Options{})
		wantLengths(t, table, err, 5)
	}
}
