package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"syscall"
)

// ports are the TCP ports that an agent has reserved for its job.
//
// A command binds its port seconds after it got the number. If two jobs had one number meanwhile,
// the clients of one would reach the server of the other. So an agent holds a lock on each number,
// which all agents on the machine respect, and which the kernel releases if the agent dies.
type ports struct {
	mu    sync.Mutex
	locks map[int]io.Closer
}

// reserve reserves the wanted port or, if that is 0, a free one that the job has not had before.
func (p *ports) reserve(_ context.Context, wanted int) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.locks[wanted] != nil {
		return wanted, nil
	}
	for range 100 {
		port, lock, err := lockFreePort(wanted)
		switch {
		case err == nil:
			p.locks[port] = lock
			return port, nil
		case !errors.Is(err, syscall.EADDRINUSE):
			return 0, err
		case wanted != 0:
			return 0, fmt.Errorf("port %d is in use by another job or program", wanted)
		}
	}
	return 0, errors.New("every free port has been handed out")
}

func (p *ports) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, lock := range p.locks {
		lock.Close()
	}
	clear(p.locks)
}

// lockFreePort takes a socket's name as the lock, because such a name has the scope of the port: one
// network namespace, and all of its users. Only Linux has names that need neither a file nor a port.
func lockFreePort(wanted int) (port int, lock io.Closer, err error) {
	probe, err := net.Listen("tcp", fmt.Sprint(":", wanted))
	if err != nil {
		return 0, nil, err
	}
	defer probe.Close()
	port = probe.Addr().(*net.TCPAddr).Port
	if runtime.GOOS == "linux" {
		lock, err = net.ListenPacket("unixgram", fmt.Sprint("@lockstep/port/", port))
	} else {
		lock, err = net.ListenPacket("udp", fmt.Sprint("127.0.0.1:", port))
	}
	return port, lock, err
}
