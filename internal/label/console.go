// Package label merges the output of many processes into whole lines that name their source.
//
// A line that is redrawn after a carriage return is a progress bar. On a terminal the bars stay
// below the other lines. Elsewhere a bar is printed now and then, and when it ends.
package label

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/plain"
)

const (
	redrawInterval  = 100 * time.Millisecond // of the bars on a terminal
	reprintInterval = 10 * time.Second       // and in a file
	maxBars         = 8                      // on a terminal at once
)

// A Stream is standard output or standard error.
type Stream byte

// The streams.
const (
	Stdout Stream = iota
	Stderr
)

// A Console is a set of writers whose lines never mix, and which never wait for its reader.
type Console struct {
	to       [2]io.Writer
	terminal bool
	drawn    int // how many bars are on the screen
	err      error
	broken   bool // by a reader that has gone

	mu      sync.Mutex
	writers []*writer
	backlog backlog

	wake, closing, closed, abandoned chan struct{}
}

// NewConsole returns a console that writes to the two streams until it is closed.
func NewConsole(stdout, stderr io.Writer) *Console {
	file, ok := stderr.(*os.File)
	return newConsole(stdout, stderr, ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb")
}

func newConsole(stdout, stderr io.Writer, terminal bool) *Console {
	c := &Console{
		to:       [2]io.Writer{stdout, stderr},
		terminal: terminal,
		backlog:  backlog{room: maxBacklog},
		wake:     make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{}), abandoned: make(chan struct{}),
	}
	go c.serve()
	return c
}

// Writer returns a writer that passes each line on as "[name] line". It cannot fail.
// Closing it ends the line that it has begun.
func (c *Console) Writer(stream Stream, name string) io.WriteCloser {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := &writer{console: c, stream: stream, label: "[" + plain.Line(name) + "] "}
	c.writers = append(c.writers, w)
	return w
}

// Printf adds a line of the program's own to standard error. The format is that of [hint.Textf].
func (c *Console) Printf(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.add(Stderr, []byte(hint.Textf(format, args...).Word(hint.Term.String)+"\n"))
}

// Abandoned returns a channel that is closed once a write has found that its pipe has no reader.
func (c *Console) Abandoned() <-chan struct{} { return c.abandoned }

// Close closes the writers, and returns once all has been written, with the first failure to.
func (c *Console) Close() error {
	c.mu.Lock()
	writers := slices.Clone(c.writers)
	c.mu.Unlock()
	for _, w := range writers {
		w.Close()
	}
	close(c.closing)
	<-c.closed
	return cmp.Or(c.err, c.backlog.close())
}

// add queues whole lines. The caller holds the lock.
func (c *Console) add(stream Stream, lines []byte) {
	if len(lines) > 0 {
		c.backlog.add(stream, lines)
		select {
		case c.wake <- struct{}{}:
		default:
		}
	}
}

// serve is the only goroutine that writes to the streams, and so the only one that can block.
func (c *Console) serve() {
	defer close(c.closed)
	interval, showBars := reprintInterval, c.printBars
	if c.terminal {
		interval, showBars = redrawInterval, c.drawBars
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-c.wake:
			c.flush()
		case <-ticker.C:
			showBars()
		case <-c.closing:
			c.flush()
			c.eraseBars()
			return
		}
	}
}

func (c *Console) flush() {
	for {
		c.mu.Lock()
		next := c.backlog.take()
		c.mu.Unlock()
		if len(next) == 0 {
			return
		}
		c.eraseBars()
		for stream, lines := range next.all {
			c.write(stream, lines)
		}
	}
}

func (c *Console) write(stream Stream, text []byte) {
	_, err := c.to[stream].Write(text)
	c.err = cmp.Or(c.err, err)
	if errors.Is(err, syscall.EPIPE) && !c.broken {
		c.broken = true
		close(c.abandoned)
	}
}

// printBars prints the bars that have moved, as lines.
func (c *Console) printBars() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, w := range c.writers {
		if bar := w.bar(); bar != nil && w.moved {
			c.add(w.stream, w.appendLine(nil, bar))
			w.moved = false
		}
	}
}

// drawBars draws with wrapping turned off, so that each bar is one row to erase.
func (c *Console) drawBars() {
	var rows []byte
	c.mu.Lock()
	count := 0
	for _, w := range c.writers {
		if bar := w.bar(); bar != nil && count < maxBars {
			rows = w.appendLine(rows, bar)
			count++
		}
	}
	c.mu.Unlock()
	if count+c.drawn > 0 {
		c.write(Stderr, fmt.Appendf(c.eraser(), "\x1b[?7l%s\x1b[?7h", rows))
		c.drawn = count
	}
}

func (c *Console) eraseBars() {
	if c.drawn > 0 {
		c.write(Stderr, c.eraser())
		c.drawn = 0
	}
}

func (c *Console) eraser() []byte {
	return append(bytes.Repeat([]byte(cursorUp), c.drawn), "\r\x1b[J"...)
}
