package slurm

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"
)

// A client is a running salloc or srun. What it was granted lasts as long as it does.
type client struct {
	program string
	pid     int
	input   io.WriteCloser

	lines  chan line // closed when the program has ended
	ignore func()    // discards all further lines
	stop   func()    // interrupts the program, and waits for its end
	err    error     // how it ended
	said   []string  // the first lines of its standard error
}

type line struct {
	text   string
	stderr bool
}

// startClient starts a command, whose errors go by the name of program.
func startClient(program string, args ...string) (*client, error) {
	ctx, interrupt := context.WithCancel(context.Background())
	cmd := command(ctx, slices.DeleteFunc(args, func(arg string) bool { return arg == "" })...)
	input, err := cmd.StdinPipe()
	if err != nil {
		interrupt()
		return nil, err
	}
	c := &client{program: program, input: input, lines: make(chan line)}
	ignored, ended := make(chan struct{}), make(chan struct{})
	c.ignore = sync.OnceFunc(func() { close(ignored) })
	c.stop = func() {
		c.ignore()
		input.Close()
		interrupt()
		<-ended
	}

	var readers sync.WaitGroup
	stream := func(stderr bool) *io.PipeWriter {
		r, w := io.Pipe()
		readers.Go(func() {
			for lines := bufio.NewScanner(r); lines.Scan(); {
				select {
				case c.lines <- line{lines.Text(), stderr}:
				case <-ignored:
				}
			}
			_, _ = io.Copy(io.Discard, r) // after a line too long to scan
		})
		return w
	}
	stdout, stderr := stream(false), stream(true)
	cmd.Stdout, cmd.Stderr = stdout, stderr

	started := make(chan error)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		if started <- err; err == nil {
			c.err = cmd.Wait()
		}
		stdout.Close()
		stderr.Close()
		readers.Wait()
		close(c.lines)
		close(ended)
	}()
	if err := <-started; err != nil {
		c.stop()
		return nil, failure(c.program, err, nil)
	}
	c.pid = cmd.Process.Pid
	return c, nil
}

// read passes lines to until, until that reports true. While it waits it calls poll, less and
// less often.
func (c *client) read(ctx context.Context, until func(line) bool, poll func() error) error {
	pause := 200 * time.Millisecond
	timer := time.NewTimer(pause)
	defer timer.Stop()
	for {
		select {
		case l, ok := <-c.lines:
			if !ok {
				return c.failure(cmp.Or(c.err, errors.New("it ended without a word")))
			}
			if l.stderr && len(c.said) < 8 {
				c.said = append(c.said, l.text)
			}
			if until(l) {
				return nil
			}
		case <-timer.C:
			if err := poll(); err != nil {
				return err
			}
			pause = slower(pause)
			timer.Reset(pause)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// hasEnded reports whether the program has ended by itself, and said all that it had to.
func (c *client) hasEnded() bool {
	select {
	case _, more := <-c.lines:
		return !more
	default:
		return false
	}
}

func (c *client) failure(err error) error { return failure(c.program, err, c.said) }
