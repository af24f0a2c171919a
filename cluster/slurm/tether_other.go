//go:build !linux

package slurm

import "syscall"

// tether keeps a command from the driver's terminal. If the driver dies, its input closes, so a
// step that still waits ends as soon as it starts.
func tether() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }
