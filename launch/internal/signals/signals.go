// Package signals holds the rules about signals that all parts of the launcher share.
package signals

import (
	"cmp"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// exitCodeBase is what a shell adds to a signal's number for a process that the signal has killed.
const exitCodeBase = 128

// ExitCode returns the exit code of a process that the signal has killed.
func ExitCode(signal syscall.Signal) int { return exitCodeBase + int(signal) }

// FromExitCode returns the signal that an exit code stands for. It is not positive for an ordinary exit.
func FromExitCode(code int) syscall.Signal { return syscall.Signal(code - exitCodeBase) }

// Number returns a signal's number. A signal that has no number counts as SIGTERM.
func Number(signal os.Signal) syscall.Signal {
	number, _ := signal.(syscall.Signal)
	return cmp.Or(number, syscall.SIGTERM)
}

// IsUserDefined reports whether a signal is SIGUSR1 or SIGUSR2. These do not stop the job. The ranks
// decide what they mean, which is usually "save a checkpoint".
func IsUserDefined(signal syscall.Signal) bool {
	return signal == syscall.SIGUSR1 || signal == syscall.SIGUSR2
}

// StoppedBy returns the words for a job or a launcher that a signal has stopped.
func StoppedBy(signal syscall.Signal) string { return "stopped by " + unix.SignalName(signal) }

// deliveryDelay is how much later than a rank the launcher may get a signal that was sent to both.
// Every death by SIGTERM is reported this much later, so the delay is short.
const deliveryDelay = 250 * time.Millisecond

// AwaitOwnCopy is called when a rank has exited. If SIGTERM killed the rank, AwaitOwnCopy waits a
// moment for the launcher to receive a signal too, and returns that signal. Slurm signals all
// processes of a job at once, and the rank that dies first must not be blamed for that.
func AwaitOwnCopy(exitCode int, received <-chan os.Signal) (signal syscall.Signal, ok bool) {
	if exitCode != ExitCode(syscall.SIGTERM) {
		return 0, false
	}
	select {
	case signal := <-received:
		return Number(signal), true
	case <-time.After(deliveryDelay):
		return 0, false
	}
}
