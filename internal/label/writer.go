package label

import (
	"bytes"
	"slices"
	"unicode/utf8"
)

// maxLine is the length at which a line is broken, so that memory stays bounded.
const maxLine = 1 << 20

// cursorUp is how tqdm gets back from a nested bar. Among others' lines it would overwrite them.
// The line feed that goes down to that bar again ends no line.
const cursorUp = "\x1b[A"

// A writer cuts one stream of one process into lines.
type writer struct {
	console *Console
	stream  Stream
	label   string

	text     []byte // since the last line feed or carriage return
	returned bool   // the line has had a carriage return
	before   []byte // the last text that one ended
	moved    bool   // since the bar was last printed
}

func (w *writer) Write(p []byte) (int, error) {
	w.console.mu.Lock()
	defer w.console.mu.Unlock()
	var lines []byte
	for rest := p; len(rest) > 0; {
		n := bytes.IndexAny(rest, "\r\n")
		if n < 0 {
			n = len(rest)
		}
		w.text, rest = append(w.text, rest[:n]...), rest[n:]
		for len(w.text) > maxLine {
			cut := maxLine
			for cut > maxLine-utf8.UTFMax && !utf8.RuneStart(w.text[cut]) {
				cut--
			}
			lines, w.text = w.appendLine(lines, w.text[:cut]), slices.Delete(w.text, 0, cut)
		}
		if len(rest) == 0 {
			break
		}
		switch {
		case rest[0] == '\r':
			w.carriageReturn()
		case w.returned && bytes.HasSuffix(w.shown(), []byte(cursorUp)):
			w.carriageReturn()
			w.before = w.before[:len(w.before)-len(cursorUp)]
		default:
			lines = w.endLine(lines)
		}
		rest = rest[1:]
	}
	w.moved = true
	w.console.add(w.stream, lines)
	return len(p), nil
}

func (w *writer) carriageReturn() {
	if w.returned = true; len(w.text) > 0 {
		w.before, w.text = w.text, w.before[:0]
	}
}

func (w *writer) Close() error {
	c := w.console
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(w.text) > 0 && !w.returned || w.bar() != nil {
		c.add(w.stream, w.endLine(nil))
	}
	c.writers = slices.DeleteFunc(c.writers, func(other *writer) bool { return other == w })
	return nil
}

// shown returns what a terminal would show of the line so far.
func (w *writer) shown() []byte {
	if len(w.text) > 0 {
		return w.text
	}
	return w.before
}

// bar returns the state of the progress bar that the line is, or nil.
func (w *writer) bar() []byte {
	if !w.returned || len(bytes.TrimSpace(bytes.ReplaceAll(w.shown(), []byte(cursorUp), nil))) == 0 {
		return nil
	}
	return w.shown()
}

func (w *writer) endLine(lines []byte) []byte {
	lines = w.appendLine(lines, w.shown())
	w.text, w.before, w.returned = w.text[:0], w.before[:0], false
	return lines
}

func (w *writer) appendLine(lines, text []byte) []byte {
	if w.returned {
		text = bytes.ReplaceAll(text, []byte(cursorUp), nil)
	}
	return append(append(append(lines, w.label...), text...), '\n')
}
