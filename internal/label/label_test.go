package label

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func write(t *testing.T, w io.Writer, text string) {
	t.Helper()
	if _, err := io.WriteString(w, text); err != nil {
		t.Fatal(err)
	}
}

func finish(t *testing.T, c *Console) {
	t.Helper()
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
}

// labelled writes text in pieces of a size.
func labelled(t *testing.T, text string, size int) string {
	var got strings.Builder
	c := NewConsole(&got, &got)
	w := c.Writer(Stdout, "n")
	for ; text != ""; text = text[min(size, len(text)):] {
		write(t, w, text[:min(size, len(text))])
	}
	finish(t, c)
	return got.String()
}

func TestLines(t *testing.T) {
	long := strings.Repeat("x", maxLine-1)
	for text, want := range map[string]string{
		"":             "",
		"a\n\nb":       "[n] a\n[n] \n[n] b\n",
		"a\r\nb\r\r\n": "[n] a\n[n] b\n",
		"\r10%\r20%\n": "[n] 20%\n",
		"10%\r20%\r":   "[n] 20%\n",
		"\r10%\r   \r": "",
		"\r0/2\n\r1%\x1b[A\n\r2%\x1b[A\n\r  \x1b[A\r1/2\n": "[n] 0/2\n[n] 1/2\n",
		"\r1%\x1b[A\x1b[A\n\n\r2%\r\x1b[Anews\n":           "[n] news\n",
		long + "x\n":                                       "[n] " + long + "x\n",
		long + "éy\n\n\r":                                  "[n] " + long + "\n[n] éy\n[n] \n",
		"\r10%\r   \rhi\nx":                                "[n] hi\n[n] x\n",
	} {
		for _, size := range []int{1 + len(text)/500, 3 + len(text)/100, 4 << 20} {
			if got := labelled(t, text, size); got != want {
				t.Errorf("%.20q in pieces of %d: got %.40q", text, size, got)
			}
		}
	}
}

func TestLinesNeverMixAndKeepTheirStream(t *testing.T) {
	var stdout, stderr strings.Builder
	c := NewConsole(&stdout, &stderr)
	writers := []io.Writer{c.Writer(Stdout, "a"), c.Writer(Stdout, "b"), c.Writer(Stderr, "a")}
	for i, text := range []string{"one ", "two ", "oh ", "three\n", "four\n", "no\n"} {
		write(t, writers[i%3], text)
	}
	finish(t, c)
	if stdout.String() != "[a] one three\n[b] two four\n" || stderr.String() != "[a] oh no\n" {
		t.Errorf("got %q and %q", &stdout, &stderr)
	}
}

func TestBars(t *testing.T) {
	const draw, erase = "\x1b[?7l[n] 20%\n\x1b[?7h", "\x1b[A\r\x1b[J"
	for terminal, want := range map[bool]string{
		false: "[n] 20%\nnews\n[n] 30%\n", // once, since it stands still
		true:  "\r\x1b[J" + draw + erase + draw + erase + "news\n[n] 30%\n",
	} {
		synctest.Test(t, func(t *testing.T) {
			var got strings.Builder
			c := newConsole(&got, &got, terminal)
			w := c.Writer(Stderr, "n")
			write(t, w, "\r10%\r20%")
			time.Sleep(map[bool]time.Duration{false: reprintInterval, true: redrawInterval}[terminal] * 5 / 2)
			c.Printf("news")
			write(t, w, "\r30%")
			finish(t, c)
			if got.String() != want {
				t.Errorf("terminal %v: got %q, want %q", terminal, &got, want)
			}
		})
	}
}

// flood writes 6 MB of numbered lines to a console whose reader has stalled, and then reads.
func flood(t *testing.T, room int64) (got string, lines int) {
	t.Setenv("TMPDIR", t.TempDir())
	r, pipe := io.Pipe()
	c := NewConsole(pipe, pipe)
	c.backlog.room = room
	w := c.Writer(Stdout, "n")
	for ; lines < 6000; lines++ {
		write(t, w, fmt.Sprintf("%995d\n", lines))
	}
	c.mu.Lock()
	if held := len(c.backlog.newest); held > blockSize+2000 {
		t.Errorf("%d bytes wait in memory", held)
	}
	c.mu.Unlock()
	go func() { pipe.CloseWithError(c.Close()) }()
	text, err := io.ReadAll(r)
	if err != nil {
		t.Fatal(err)
	}
	return string(text), lines
}

func TestAStalledReaderBlocksNobodyAndMissesNothing(t *testing.T) {
	got, lines := flood(t, maxBacklog)
	var want strings.Builder
	for i := range lines {
		fmt.Fprintf(&want, "[n] %995d\n", i)
	}
	if got != want.String() {
		t.Errorf("got %d bytes of %d, or another order", len(got), want.Len())
	}
}

func TestWhatTheDiskCannotHoldIsCounted(t *testing.T) {
	got, lines := flood(t, 3*blockSize)
	warning := regexp.MustCompile(`warning: left out (\d+) bytes.*\n`)
	lost := 0
	for _, match := range warning.FindAllStringSubmatch(got, -1) {
		n, _ := strconv.Atoi(match[1])
		lost += n
	}
	if kept := len(warning.ReplaceAllString(got, "")); lost == 0 || kept+lost != lines*1000 {
		t.Errorf("kept %d and lost %d of %d bytes", kept, lost, lines*1000)
	}
}

func TestCloseReportsAFailedWrite(t *testing.T) {
	r, pipe := io.Pipe()
	r.Close()
	c := NewConsole(pipe, pipe)
	c.Printf("unheard")
	if err := c.Close(); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func FuzzLines(f *testing.F) {
	f.Add("a\r\n\nb\rc", uint8(1))
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		got := labelled(t, text, int(size)+1)
		if whole := labelled(t, text, len(text)); got != whole {
			t.Fatalf("got %q in pieces and %q at once", got, whole)
		}
		var kept strings.Builder
		for line := range strings.Lines(got) {
			kept.WriteString(strings.TrimPrefix(line, "[n] "))
		}
		if !strings.Contains(text, "\r") && strings.TrimSuffix(kept.String(), "\n") != strings.TrimSuffix(text, "\n") {
			t.Fatalf("%q became %q", text, got)
		}
	})
}
