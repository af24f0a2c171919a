package launch

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// Exit codes that shells and timeout(1) use.
const (
	codeStalled = 124
	codeSignal  = 128
)

const quotedLines = 20

// A Failure says why a job's ranks did not all succeed. Its text quotes their last output.
type Failure struct {
	// Rank is the first that failed, or the one that the others waited for. It is -1 if the job
	// was stopped, stalled or lost a node.
	Rank int
	// Where is the innermost line of the user's code that it was on, if that is known.
	Where string
	// Code is what to exit with: the rank's status, 128 plus the number of the signal that killed
	// it or stopped the job, 124 after a stall or a hang, or 1 for a lost node.
	Code int

	text   hint.Text
	wanted bool  // the user asked for it, so there is no restart
	grows  bool  // more nodes are to join
	lost   *rank // the first that was lost with its node
}

func (f *Failure) Error() string { return f.text.String() }

// Text keeps the lines of the message apart when the command prints it.
func (f *Failure) Text() hint.Text { return f.text }

func (f *Failure) quote(heading string, lines []string) {
	f.text = append(f.text, hint.Break, heading)
	for _, line := range lines {
		f.text = append(f.text, hint.Break, "  "+line)
	}
}

func stoppedBy(signal syscall.Signal) error {
	return &Failure{Rank: -1, Code: codeSignal + int(signal), text: hint.Textf("stopped by %s", unix.SignalName(signal)), wanted: true}
}

// blame words the failure of a rank that has ended.
func blame(r *rank, where string) error {
	exit, exited := errors.AsType[*cluster.ExitError](r.err)
	if !exited {
		return hint.With(&Failure{Rank: -1, Code: 1, text: hint.Message(r.err)},
			"if the node is up, it may have run out of memory; to outlast the loss, raise {MaxRestarts} or lower {MinNodes}")
	}
	f := &Failure{Rank: r.global, Where: where, Code: exit.Code, text: hint.Textf("%v failed first: %s", r.place, exit.Reason)}
	if where != "" {
		f.text = append(f.text, ", at "+where)
	}
	if exit.Code == codeSignal+int(syscall.SIGKILL) {
		f.text = append(f.text, ", likely for running out of memory")
	}
	if lines := r.stderr.lines(quotedLines); lines != nil {
		f.quote("its error output ends:", lines)
	} else if lines := r.stdout.lines(quotedLines); lines != nil {
		f.quote("its output ends:", lines)
	}
	switch syscall.Signal(exit.Code - codeSignal) {
	case syscall.SIGKILL:
		return hint.With(f, "'dmesg -T' on %s shows if the kernel did it; use fewer ranks or DataLoader workers on a node, or ask for more memory", r.worker.Node.Name)
	case syscall.SIGUSR1, syscall.SIGUSR2:
		return hint.With(f, "a program that is sent this signal must handle it, in Python with signal.signal")
	case syscall.SIGBUS:
		return hint.With(f, "/dev/shm may be full, which in a container is small unless --shm-size is set")
	case syscall.SIGSEGV, syscall.SIGABRT, syscall.SIGILL, syscall.SIGFPE:
		return hint.With(f, "{Env} PYTHONFAULTHANDLER=1 shows all that Python was doing")
	}
	if strings.Contains(exit.Reason, "could not start") {
		return hint.With(f, "%s needs the program and the working directory; PYTHON_EXEC chooses the Python", r.worker.Node.Name)
	}
	return f
}

// peerLoss matches what gloo, NCCL and PyTorch's store say when another rank has gone or has not come.
var peerLoss = regexp.MustCompile(`(?i)connection (closed|reset) by (remote )?peer|gloo.*(read|write) error|gloo.*broken pipe|` +
	`remote process exited|ncclRemoteError|DistNetworkError|connection was likely closed|` +
	`Timed out waiting \d+ms|collective operation timeout|DistStoreError`)

// isEcho reports whether a rank failed only because another had. Python closes its sockets long
// before it exits, so the rank that raised is not always the first to be seen dead.
func isEcho(r *rank) bool {
	_, exited := errors.AsType[*cluster.ExitError](r.err)
	lines := r.stderr.lines(quotedLines)
	for i, line := range slices.Backward(lines) {
		if strings.Contains(line, "Traceback (most recent call last)") {
			lines = lines[i:] // what came before did not end it
			break
		}
	}
	return exited && slices.ContainsFunc(lines, peerLoss.MatchString)
}

// stalled lists what each rank said last.
func stalled(ranks []*rank, timeout time.Duration) error {
	text := hint.Textf("no rank has printed for %v; their last output:", timeout)
	for _, r := range ranks {
		text = append(text, hint.Break, fmt.Sprint("  ", r.place))
		if r.ended {
			text = append(text, ", which has finished")
		}
		last := r.lastUsed()
		if lines := last.lines(1); lines != nil {
			text = append(text, fmt.Sprintf(", %v ago: %s", time.Since(last.written()).Round(time.Second/10), lines[0]))
		} else {
			text = append(text, ": nothing")
		}
	}
	return hint.With(&Failure{Rank: -1, Code: codeStalled, text: text},
		"the rank that differs from the others is the likely cause; if the job is only quiet, raise {StallTimeout}")
}

// lastUsed returns the stream that the rank wrote to last.
func (r *rank) lastUsed() *tail {
	if r.stderr.written().After(r.stdout.written()) {
		return &r.stderr
	}
	return &r.stdout
}
