package launch

import (
	"bytes"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// tailBytes is how much of a stream is kept. That is several times the lines that a failure quotes.
	tailBytes = 16 << 10
	// maxQuotedLineBytes is the length above which the middle of a line is left out.
	maxQuotedLineBytes = 1000
)

// A tail keeps the end of what a rank has written to a stream. It is safe for concurrent use.
type tail struct {
	mu      sync.Mutex
	text    []byte
	written time.Time
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text, t.written = append(t.text, p[max(0, len(p)-tailBytes):]...), time.Now()
	if len(t.text) > 2*tailBytes {
		t.text = slices.Delete(t.text, 0, len(t.text)-tailBytes)
	}
	return len(p), nil
}

// replace sets the text to lines that another launcher has sent. It does nothing if there are none.
func (t *tail) replace(lines []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(lines) > 0 {
		t.text, t.written = []byte(strings.Join(lines, "\n")), time.Now()
	}
}

// lastWrite returns the time of the last write.
func (t *tail) lastWrite() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.written
}

// lines returns the last n lines that are not blank, or nil if there are none. Of a line that has been
// redrawn after a carriage return, as a progress bar is, it returns only the last state.
func (t *tail) lines(n int) (lines []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for line := range bytes.Lines(t.text) {
		line = bytes.TrimRight(line, " \t\r\n")
		line = line[bytes.LastIndexByte(line, '\r')+1:]
		if len(line) > maxQuotedLineBytes {
			line = slices.Concat(line[:maxQuotedLineBytes/2], []byte(" [...] "), line[len(line)-maxQuotedLineBytes/2:])
		}
		if len(line) > 0 {
			lines = append(lines, strings.ToValidUTF8(string(line), "\uFFFD"))
		}
	}
	return lines[max(0, len(lines)-n):]
}
