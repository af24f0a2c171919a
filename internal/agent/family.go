package agent

import (
	"errors"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A family is this process's descendants, orphans included. It reaps them all, so a process
// that has one must start no child by other means.
type family struct {
	mu       sync.Mutex
	children map[int]*child
	ended    atomic.Bool
}

type child struct {
	pid    int
	exited chan syscall.WaitStatus
}

func newFamily() (*family, error) {
	if err := adoptOrphans(); err != nil {
		return nil, err
	}
	f := &family{children: map[int]*child{}}
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, syscall.SIGCHLD)
	go func() {
		for range deaths {
			f.reap()
		}
	}()
	return f, nil
}

func (f *family) start(path string, args []string, attr *os.ProcAttr) (*child, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ended.Load() {
		return nil, errors.New("the job is ending")
	}
	process, err := os.StartProcess(path, args, attr)
	if err != nil {
		return nil, err
	}
	c := &child{process.Pid, make(chan syscall.WaitStatus, 1)}
	f.children[c.pid] = c
	return c, process.Release()
}

func (f *family) reap() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if errors.Is(err, syscall.EINTR) {
			continue
		} else if pid <= 0 {
			return
		}
		if c := f.children[pid]; c != nil {
			// A child leads a process group, which ends with it. The id cannot have been reused
			// while the group has members.
			_ = syscall.Kill(-pid, syscall.SIGKILL)
			delete(f.children, pid)
			c.exited <- status
		}
	}
}

// kill ends a child's process group, unless the child is gone already.
func (f *family) kill(c *child) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.children[c.pid] == c {
		_ = syscall.Kill(-c.pid, syscall.SIGKILL)
	}
}

// killAll ends every descendant, and lets no more start. Those that fork meanwhile are found
// in the next round. It gives up on a process that the kernel will not let die.
func (f *family) killAll(session int) {
	const patience = 10 * time.Second
	f.ended.Store(true) // reap takes the lock, so a start that missed this is over by then
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		f.reap()
		pids := descendants(session)
		if len(pids) == 0 {
			return
		}
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
}
