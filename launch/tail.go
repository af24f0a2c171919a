package launch

import (
	"bytes"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	tailBytes = 16 << 10
	tailWidth = 1000 // the most that is quoted of a line
)

// A tail is the end of what a rank wrote to a stream.
type tail struct {
	mu   sync.Mutex
	text []byte
	when time.Time
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text, t.when = append(t.text, p[max(0, len(p)-tailBytes):]...), time.Now()
	if len(t.text) > 2*tailBytes {
		t.text = slices.Delete(t.text, 0, len(t.text)-tailBytes)
	}
	return len(p), nil
}

// set replaces the text with lines from another launcher, unless there are none.
func (t *tail) set(lines []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(lines) > 0 {
		t.text, t.when = []byte(strings.Join(lines, "\n")), time.Now()
	}
}

// written returns the time of the last write.
func (t *tail) written() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.when
}

// lines returns up to n last lines that are not blank, and of a progress bar the last state.
func (t *tail) lines(n int) (lines []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for line := range bytes.Lines(t.text) {
		line = bytes.TrimRight(line, " \t\r\n")
		line = line[bytes.LastIndexByte(line, '\r')+1:]
		if len(line) > tailWidth {
			line = slices.Concat(line[:tailWidth/2], []byte(" [...] "), line[len(line)-tailWidth/2:])
		}
		if len(line) > 0 {
			lines = append(lines, strings.ToValidUTF8(string(line), "\uFFFD"))
		}
	}
	return lines[max(0, len(lines)-n):]
}
