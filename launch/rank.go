package launch

import (
	"errors"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

// signalBuffer is how many signals can wait to be sent to one rank.
const signalBuffer = 8

// A rank is one process of an attempt.
type rank struct {
	position
	signals        chan syscall.Signal // those that are still to be sent to the process
	stdout, stderr tail
	onPipeData     func(pipe string, data []byte) // gets what the observer in the process writes

	ended bool
	err   error // the result of running the rank; it may be read only once ended is set
}

func newRank(p position) *rank {
	return &rank{position: p, signals: make(chan syscall.Signal, signalBuffer)}
}

// signal never blocks, and drops the signal if the buffer is full. That happens only if the rank's
// node no longer answers, and such a node is about to be declared lost.
func (r *rank) signal(signal syscall.Signal) {
	select {
	case r.signals <- signal:
	default:
	}
}

// exitError returns how an ended rank's process failed. It returns nil if the process succeeded, or
// if the process's own result is not known because its node was lost.
func (r *rank) exitError() *cluster.ExitError {
	exit, _ := errors.AsType[*cluster.ExitError](r.err)
	return exit
}

// describeExit says in words how an ended rank has ended.
func (r *rank) describeExit() string {
	if r.err == nil {
		return "exited with status 0"
	} else if exit := r.exitError(); exit != nil {
		return exit.Reason
	}
	return "was lost with its node"
}

// lastUsedStream returns the stream that the rank wrote to last.
func (r *rank) lastUsedStream() *tail {
	if r.stderr.lastWrite().After(r.stdout.lastWrite()) {
		return &r.stderr
	}
	return &r.stdout
}

// lastLine returns the last line of the stream that the rank wrote to last, and the time of that write.
// The line is empty if that stream has only blank lines.
func (r *rank) lastLine() (line string, written time.Time) {
	stream := r.lastUsedStream()
	written = stream.lastWrite()
	if lines := stream.lines(1); lines != nil {
		line = lines[0]
	}
	return line, written
}
