// Package local is the engine for one machine. It needs nothing installed and opens no port.
package local

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/internal/agent"
)

// An Engine shares this machine among the jobs that are started through it. It knows nothing
// of other engines or processes. Its zero value is ready to use.
type Engine struct {
	// Custom holds the machine's custom resources. CPUs and GPUs are found.
	Custom map[string]float64

	setup   sync.Once
	ledger  *ledger
	divided bool // its GPUs are MIG devices
}

func (e *Engine) resources() *ledger {
	e.setup.Do(func() {
		gpus := findGPUs()
		e.divided = len(gpus) > 0 && strings.HasPrefix(gpus[0], "MIG-")
		e.ledger = newLedger(float64(runtime.NumCPU()), gpus, maps.Clone(e.Custom))
	})
	return e.ledger
}

// Traits says that this machine is all there is.
func (e *Engine) Traits() cluster.Traits {
	e.resources()
	return cluster.Traits{OneMachine: true, SharedFiles: true, OneGPUEach: e.divided}
}

// Nodes returns this machine.
func (e *Engine) Nodes(context.Context) ([]cluster.Node, error) {
	name, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	l := e.resources()
	return []cluster.Node{{Name: name, Address: "127.0.0.1", Head: true, Here: true, Total: l.total, Free: l.free()}}, nil
}

// Allocate starts one agent, once this engine's other jobs leave room for it.
func (e *Engine) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	nodes, err := e.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	if len(claim.Bundles) != 1 {
		return nil, fmt.Errorf("%w: it needs %d nodes, and there is one", cluster.ErrNeverFits, len(claim.Bundles))
	}
	need := claim.Bundles[0].Resources
	gpus, giveBack, err := e.resources().take(ctx, need, claim.Waiting)
	if err != nil {
		return nil, err
	}

	env := os.Environ()
	if need.GPUs > 0 {
		env = append(env, "CUDA_VISIBLE_DEVICES="+strings.Join(gpus, ","))
	}
	a, stop, err := startAgent(ctx, claim.Args, env)
	if err != nil {
		giveBack()
		return nil, err
	}
	a.Node = nodes[0]
	release := sync.OnceFunc(func() { stop(); giveBack() })
	return &cluster.Allocation{
		Agents:  []cluster.Agent{a},
		Release: func(context.Context) error { release(); return nil },
	}, nil
}

// startAgent runs an agent that is connected to the driver by a socket pair.
func startAgent(ctx context.Context, args, env []string) (a cluster.Agent, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return a, nil, err
	}
	conn, socket, err := agent.SocketPair()
	if err != nil {
		return a, nil, err
	}
	defer socket.Close()

	var stderr bytes.Buffer
	cmd := exec.Command(self, slices.Concat(args, []string{agent.Inherited})...)
	cmd.Env, cmd.Stdin, cmd.Stderr = env, socket, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C is the driver's to handle
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		conn.Close()
		return a, nil, err
	}
	stop = sync.OnceFunc(func() {
		conn.Close()
		_ = cmd.Process.Signal(os.Interrupt) // the keeper kills the rest
		_ = cmd.Wait()
	})

	cancelled := context.AfterFunc(ctx, stop)
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if !cancelled() || err != nil {
		stop()
		return a, nil, errors.Join(context.Cause(ctx), fmt.Errorf("the agent did not start: %s", bytes.TrimSpace(stderr.Bytes())))
	}
	dial := func(context.Context, int) (net.Conn, error) { return conn, nil }
	return cluster.Agent{Greeting: strings.TrimSpace(line), Dial: dial}, stop, nil
}
