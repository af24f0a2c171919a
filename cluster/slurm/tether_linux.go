package slurm

import "syscall"

// tether has a command interrupted when the driver dies, but not by the driver's terminal.
func tether() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGINT}
}
