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

	// A child leads a process group, which ends with it. But if the whole group was signalled,
	// a shell may die at once while its program saves a checkpoint, so the group is waited for.
	groupSignalled bool
	status         *syscall.WaitStatus // the leader's, once it is dead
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
	c := &child{pid: process.Pid, exited: make(chan syscall.WaitStatus, 1)}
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
			c.status = &status
			f.bury(c)
		}
	}
}

// bury ends the group of a dead child. Its id cannot have been reused while it has members.
func (f *family) bury(c *child) {
	if c.groupSignalled && syscall.Kill(-c.pid, 0) == nil {
		time.AfterFunc(10*time.Millisecond, func() {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.bury(c)
		})
		return
	}
	_ = syscall.Kill(-c.pid, syscall.SIGKILL)
	delete(f.children, c.pid)
	c.exited <- *c.status
}

// signal signals a child or its process group, unless the child is gone already.
func (f *family) signal(pid int, signal syscall.Signal, group bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if c := f.children[pid]; c != nil {
		if group {
			c.groupSignalled, pid = c.groupSignalled || signal != syscall.SIGURG, -pid // which ends nothing
		}
		_ = syscall.Kill(pid, signal)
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

// end kills every descendant, and lets no more start.
func (f *family) end(session int) {
	f.ended.Store(true) // reap takes the lock, so a start that missed this is over by then
	f.killAll(session)
}

// killAll kills every descendant. Those that fork meanwhile are found in the next round.
// It gives up on a process that the kernel will not let die.
func (f *family) killAll(session int) {
	const patience = 10 * time.Second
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
