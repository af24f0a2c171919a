package agent

import (
	"errors"
	"os"
	"syscall"
	"time"
)

// maxPipe is the most that a pipe can hold on a default Linux system.
const maxPipe = 1 << 20

// An output passes on what a process writes to one of its streams, until all writers are gone.
type output struct {
	pipe *os.File
	done chan struct{}
}

// newOutput returns an output and the end to write to. pass must not keep its argument.
func newOutput(pass func([]byte)) (*output, *os.File, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	return readOutput(r, pass), w, nil
}

func readOutput(r *os.File, pass func([]byte)) *output {
	o := &output{r, make(chan struct{})}
	go func() {
		defer close(o.done)
		defer r.Close()
		buffer := make([]byte, 32<<10)
		for {
			n, err := r.Read(buffer)
			if n > 0 {
				pass(buffer[:n])
			}
			if errors.Is(err, os.ErrDeadlineExceeded) {
				o.drain(buffer, pass)
			}
			if err != nil {
				return
			}
		}
	}()
	return o
}

// finish passes on what is in the pipe, however long that takes, but does not wait for a
// daemon that inherited the pipe and may hold it for ever.
func (o *output) finish() {
	_ = o.pipe.SetReadDeadline(time.Now()) // fails only if the pipe has ended already
	<-o.done
}

func (o *output) drain(buffer []byte, pass func([]byte)) {
	raw, err := o.pipe.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		for left := maxPipe; left > 0; {
			n, _ := syscall.Read(int(fd), buffer) // the descriptor does not block
			if n <= 0 {
				return
			}
			pass(buffer[:n])
			left -= n
		}
	})
}
