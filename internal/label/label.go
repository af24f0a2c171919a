// Package label merges the output of many processes into whole lines that name their source.
package label

import (
	"bytes"
	"errors"
	"io"
	"sync"
)

// maxLine is the length at which a line is broken, so that memory stays bounded.
const maxLine = 64 << 10

// An Output is a set of writers whose lines never mix. Its zero value is ready to use.
type Output struct {
	mu      sync.Mutex
	writers []*writer
}

// Writer returns a writer that passes each line on to w as "[name] line". A carriage return
// ends a line too, so each state of a progress bar is one.
func (o *Output) Writer(w io.Writer, name string) io.Writer {
	o.mu.Lock()
	defer o.mu.Unlock()
	labelled := &writer{output: o, to: w, label: "[" + name + "] "}
	o.writers = append(o.writers, labelled)
	return labelled
}

// Flush ends the lines that have been begun.
func (o *Output) Flush() (err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, w := range o.writers {
		if len(w.line) > 0 {
			_, failure := w.to.Write(w.endLine(nil))
			err = errors.Join(err, failure)
		}
	}
	return err
}

type writer struct {
	output *Output
	to     io.Writer
	label  string
	line   []byte
	ended  bool // by something other than a line feed, so one that follows ends nothing
}

func (w *writer) Write(p []byte) (int, error) {
	w.output.mu.Lock()
	defer w.output.mu.Unlock()
	var lines []byte
	for rest := p; len(rest) > 0; {
		n := bytes.IndexAny(rest, "\r\n")
		if n < 0 {
			n = len(rest)
		}
		n = min(n, maxLine-len(w.line))
		w.line, rest = append(w.line, rest[:n]...), rest[n:]
		switch {
		case len(w.line) == maxLine:
			lines, w.ended = w.endLine(lines), true
		case len(rest) > 0:
			if len(w.line) > 0 || rest[0] == '\n' && !w.ended {
				lines, w.ended = w.endLine(lines), true
			}
			w.ended, rest = w.ended && rest[0] == '\r', rest[1:]
		}
	}
	if len(lines) > 0 {
		if _, err := w.to.Write(lines); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (w *writer) endLine(lines []byte) []byte {
	lines = append(append(append(lines, w.label...), w.line...), '\n')
	w.line = w.line[:0]
	return lines
}
