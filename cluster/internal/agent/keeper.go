package agent

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// lifeline is the agent's descriptor of a pipe that closes when its keeper dies.
const lifeline = 3

// outliveSIGTERM is for Slurm and systemd, which send it to all of a job's processes at once.
// The commands then need time to save their work, and the driver decides how much. The signal is
// caught and not ignored, or they would inherit that.
func outliveSIGTERM() { signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM) }

// keep runs the agent, and kills whatever it leaves behind.
func keep(args []string) error {
	self, err := executable()
	if err != nil {
		return err
	}
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ours.Close()
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGHUP)
	outliveSIGTERM()

	family, err := newFamily()
	if err != nil {
		return err
	}
	agent, err := family.start(self, append([]string{os.Args[0], asAgent}, args...), &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr, lifeline: theirs},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return err
	}
	defer family.end(agent.pid)
	os.Stdin.Close() // which may be the driver's connection, and must close with the agent

	select {
	case <-signals:
		return errors.New("stopped by a signal")
	case status := <-agent.exited:
		if status.Signaled() {
			return fmt.Errorf("ended by signal %d (%v)", status.Signal(), status.Signal())
		} else if status.ExitStatus() != 0 {
			return fmt.Errorf("exited with status %d", status.ExitStatus())
		}
		return nil
	}
}
