package launch

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch/internal/signals"
)

const (
	// timeoutExitCode is the exit code after a stall or a hang. It is the one that timeout(1) uses.
	timeoutExitCode = 124
	// quotedLines is how many lines of a failed rank's output are quoted: the end of a traceback, within one screen.
	quotedLines = 20
)

// A Failure says why a job's ranks did not all succeed. Its message quotes the end of their output.
type Failure struct {
	// Rank is the first rank that failed, or the rank that the others waited for. It is -1 if the job
	// was stopped, stalled or lost a node.
	Rank int
	// Where is the innermost line of the user's code that this rank was on, if that is known.
	Where string
	// Code is the exit code for the launcher. It is the rank's own exit code, or 128 plus the number of
	// the signal that killed the rank or stopped the job, or 124 after a stall or a hang, or 1 for a lost node.
	Code int

	text         hint.Text
	noRestart    bool  // the job was told to stop, so it must not restart
	forMoreNodes bool  // the ranks were stopped only so that more nodes can join
	lostRank     *rank // the first rank that was lost with its node
}

func (f *Failure) Error() string { return f.text.String() }

// Text returns the message with its line breaks marked, so that the command can print them as such.
func (f *Failure) Text() hint.Text { return f.text }

// quote adds a heading and some indented lines to the message.
func (f *Failure) quote(heading string, lines []string) {
	f.text = append(f.text, hint.Break, heading)
	for _, line := range lines {
		f.text = append(f.text, hint.Break, "  "+line)
	}
}

func stoppedBy(signal syscall.Signal) error {
	return &Failure{Rank: -1, Code: signals.ExitCode(signal), text: hint.Text{signals.StoppedBy(signal)}, noRestart: true}
}

// nodeFailure describes the loss of a node. The rank is the first one that was lost with the node, or nil
// if the ranks had not started.
func nodeFailure(cause error, lostRank *rank) error {
	return hint.With(&Failure{Rank: -1, Code: 1, text: hint.Message(cause), lostRank: lostRank},
		"if the node is up, it may have run out of memory; to outlast the loss, raise {MaxRestarts} or lower {MinNodes}")
}

// rankFailure describes how a rank has failed, quotes its output, and suggests a fix for the causes that it
// recognises. Where is the line of code that the rank was on, or "".
func rankFailure(r *rank, where string) error {
	exit := r.exitError()
	if exit == nil {
		return nodeFailure(r.err, r)
	}
	f := &Failure{Rank: r.globalRank, Where: where, Code: exit.Code, text: hint.Textf("%v failed first: %s", r.position, exit.Reason)}
	if where != "" {
		f.text = append(f.text, ", at "+where)
	}
	if exit.Code == signals.ExitCode(syscall.SIGKILL) {
		f.text = append(f.text, ", likely for running out of memory")
	}
	if lines := r.stderr.lines(quotedLines); lines != nil {
		f.quote("its error output ends:", lines)
	} else if lines := r.stdout.lines(quotedLines); lines != nil {
		f.quote("its output ends:", lines)
	}
	switch signals.FromExitCode(exit.Code) {
	case syscall.SIGKILL:
		return hint.With(f, "'dmesg -T' on %s shows if the kernel did it; use fewer ranks or DataLoader workers on a node, or ask for more memory", r.worker.Node.Name)
	case syscall.SIGUSR1, syscall.SIGUSR2:
		return hint.With(f, "a program that is sent this signal must handle it, in Python with signal.signal")
	case syscall.SIGBUS:
		return hint.With(f, "/dev/shm may be full, which in a container is small unless --shm-size is set")
	case syscall.SIGSEGV, syscall.SIGABRT, syscall.SIGILL, syscall.SIGFPE:
		return hint.With(f, "{Env} PYTHONFAULTHANDLER=1 shows all that Python was doing")
	}
	if exit.NotStarted {
		return hint.With(f, "%s needs the program and the working directory; PYTHON_EXEC chooses the Python", r.worker.Node.Name)
	}
	return f
}

// peerLossMessage matches the errors of gloo, NCCL and PyTorch's store for a rank that has gone or has never come.
var peerLossMessage = regexp.MustCompile(`(?i)connection (closed|reset) by (remote )?peer|gloo.*(read|write) error|gloo.*broken pipe|` +
	`remote process exited|ncclRemoteError|DistNetworkError|connection was likely closed|` +
	`Timed out waiting \d+ms|collective operation timeout|DistStoreError`)

// hadSecondaryFailure reports whether a rank failed only because of another rank. The order of exits does
// not show that: Python closes its sockets long before it exits, so the peers of the rank that raised
// an exception often exit first.
func hadSecondaryFailure(r *rank) bool {
	lines := r.stderr.lines(quotedLines)
	for i, line := range slices.Backward(lines) {
		if strings.Contains(line, "Traceback (most recent call last)") {
			lines = lines[i:] // Errors before the last traceback did not end the process.
			break
		}
	}
	return r.exitError() != nil && slices.ContainsFunc(lines, peerLossMessage.MatchString)
}

// stallFailure lists the last line that each rank has printed.
func stallFailure(ranks []*rank, timeout time.Duration) error {
	text := hint.Textf("no rank has printed for %v; their last output:", timeout)
	for _, r := range ranks {
		text = append(text, hint.Break, fmt.Sprint("  ", r.position))
		if r.ended {
			text = append(text, ", which has finished")
		}
		if line, written := r.lastLine(); line != "" {
			text = append(text, fmt.Sprintf(", %v ago: %s", time.Since(written).Round(time.Second/10), line))
		} else {
			text = append(text, ": nothing")
		}
	}
	return hint.With(&Failure{Rank: -1, Code: timeoutExitCode, text: text},
		"the rank that differs from the others is the likely cause; if the job is only quiet, raise {StallTimeout}")
}
