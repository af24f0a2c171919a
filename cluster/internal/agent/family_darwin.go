package agent

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func executable() (string, error) { return os.Executable() }

// adoptOrphans does nothing, as on macOS only launchd can.
func adoptOrphans() error { return nil }

// descendants returns the other processes of the agent's session. One that has started a
// session of its own cannot be found.
func descendants(session int) (pids []int) {
	const zombie = 5
	all, _ := unix.SysctlKinfoProcSlice("kern.proc.uid", os.Getuid())
	for _, process := range all {
		pid := int(process.Proc.P_pid)
		if sid, err := unix.Getsid(pid); err == nil && sid == session && pid != os.Getpid() && process.Proc.P_stat != zombie {
			pids = append(pids, pid)
		}
	}
	return pids
}

func groupLeader() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// armFuse does nothing, as macOS cannot choose the signal that a pipe sends.
func armFuse(*os.File, int) {}
