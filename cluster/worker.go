package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cluster/internal/agent"
)

// A Worker is a share of one node. Any number of commands and calls may run on it at once.
type Worker struct {
	Role  string
	Index int      // among the workers of its role
	Node  Node     // Node.Address is where other workers reach it
	Host  string   // the host name that its processes see
	GPUs  []string // its own, as CUDA_VISIBLE_DEVICES names them

	link      *link
	number    int // within the job
	env       []string
	wholeNode bool
}

// String names the worker, as in "trainer 3 on node1".
func (w *Worker) String() string {
	if w.wholeNode {
		return w.Node.Name
	}
	return fmt.Sprintf("%s %d on %s", roleName(w.Role), w.Index, w.Node.Name)
}

func roleName(role string) string { return cmp.Or(role, "worker") }

// A Command is a program to run. No shell reads its arguments, and it has no standard input.
type Command struct {
	Args []string
	Env  []string // NAME=value pairs, added to the environment that the engine gave the agent
	Dir  string   // by default where the engine started the agent

	// The output goes to these, one write at a time, or nowhere if they are nil.
	// A slow writer slows the command down.
	Stdout, Stderr io.Writer

	// Signals are passed on to the process once it has started.
	Signals <-chan syscall.Signal
	// SignalGroup passes them to its whole process group, as a shell script needs.
	// Run then waits for all of the group.
	SignalGroup bool

	Private *Private
}

// Private gives a command a temporary directory on its node, which no other user can read. If the
// node cannot make one, the command runs without.
type Private struct {
	// Files are their texts by name.
	Files map[string]string
	// Pipes are the names of named pipes. Hear gets what is written to them.
	Pipes []string
	Hear  func(pipe string, data []byte)
	// Paths are variables to set to a path, which starts from the directory.
	Paths map[string]string
	// SearchPath is a variable, such as PYTHONPATH, at whose head the directory goes.
	SearchPath string
}

// An ExitError says that a command failed, or that a worker's functions lost their process.
type ExitError struct {
	Worker *Worker
	// Code is the exit status, or as in a shell 128 plus the signal that killed the process,
	// 127 for a program that was not found, and 126 for one that could not start.
	Code int
	// Reason says it in words, as in "python was killed by SIGSEGV".
	Reason string
	// NotStarted reports that the program never ran.
	NotStarted bool
}

func (e *ExitError) Error() string { return fmt.Sprintf("%v: %s", e.Worker, e.Reason) }

// Run runs a command and waits for it. When it ends, or ctx does, its process group is killed.
func (w *Worker) Run(ctx context.Context, command Command) error {
	if len(command.Args) == 0 {
		return errors.New("the command has no program")
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	write := func(to io.Writer, output []byte) {
		if to != nil && len(output) > 0 {
			if _, err := to.Write(output); err != nil {
				abort(fmt.Errorf("%v: writing the output: %w", w, err))
			}
		}
	}

	var exit agent.Exit
	request := agent.Command{Args: command.Args, Env: slices.Concat(w.env, command.Env), Dir: command.Dir}
	if p := command.Private; p != nil {
		request.Private = &agent.Private{Files: p.Files, Pipes: p.Pipes, Paths: p.Paths, SearchPath: p.SearchPath}
	}
	err := w.link.do(ctx, func(callCtx context.Context) error {
		return agent.Run.Do(callCtx, w.link.Endpoint, request, func(e agent.Event) error {
			if e.PID != 0 && command.Signals != nil {
				go w.relay(ctx, command, e.PID)
			}
			if e.Pipe != "" {
				command.Private.Hear(e.Pipe, e.Data)
			}
			write(command.Stdout, e.Stdout)
			write(command.Stderr, e.Stderr)
			exit = e.Exit
			return context.Cause(ctx)
		})
	})
	if err == nil && exit.Reason != "" {
		return &ExitError{w, exit.Code, command.Args[0] + " " + exit.Reason, exit.NotStarted}
	}
	return err
}

// relay passes a running command its signals.
func (w *Worker) relay(ctx context.Context, command Command, pid int) {
	for {
		select {
		case signal, open := <-command.Signals:
			if !open {
				return
			}
			notice := agent.Notice{PID: pid, Signal: unix.SignalName(signal), Group: command.SignalGroup}
			_ = w.link.do(ctx, func(ctx context.Context) error { // Run reports a lost link
				_, err := agent.Signal.Do(ctx, w.link.Endpoint, notice)
				return err
			})
		case <-ctx.Done():
			return
		}
	}
}

// ClearNode kills all that the job has started on the worker's node, even processes that left their
// group, and returns once they are dead. New commands can follow.
func (w *Worker) ClearNode(ctx context.Context) error {
	return w.link.do(ctx, func(ctx context.Context) error {
		_, err := agent.Kill.Do(ctx, w.link.Endpoint, true)
		return err
	})
}

// FreePort returns a TCP port that is free on all of the node's interfaces. No job gets the same one
// on this node again while this job lasts, but another program may take it.
func (w *Worker) FreePort(ctx context.Context) (port int, err error) { return w.ReservePort(ctx, 0) }

// ReservePort is like [Worker.FreePort] for the wanted port, and fails if a program listens on that
// port or another job has reserved it. A wanted port of 0 stands for any.
func (w *Worker) ReservePort(ctx context.Context, wanted int) (port int, err error) {
	err = w.link.do(ctx, func(ctx context.Context) (err error) {
		port, err = agent.ReservePort.Do(ctx, w.link.Endpoint, wanted)
		return err
	})
	return port, err
}

// RunAll runs a command on each worker at once and waits for all. Its error joins every
// failure, in the order of the workers.
func RunAll(ctx context.Context, workers []*Worker, command func(*Worker) Command) error {
	var pool Pool[int]
	for i, w := range workers {
		c := command(w)
		pool.Add(ctx, w, func(ctx context.Context) (int, error) { return i, w.Run(ctx, c) })
	}
	failures := make([]error, len(workers))
	for result := range pool.All(context.WithoutCancel(ctx)) { // the runs end with ctx
		failures[result.Value] = result.Err
	}
	if ctx.Err() != nil && errors.Is(errors.Join(failures...), context.Cause(ctx)) {
		return context.Cause(ctx)
	}
	return errors.Join(failures...)
}

// Colocated splits workers into those on a node and the others. The node is a name, an address
// or [ThisNode]; if it is "", it is the first of those that hold the most of the workers.
func Colocated(workers []*Worker, node string) (on, others []*Worker) {
	if node == "" {
		counts := map[string]int{}
		for _, w := range workers {
			counts[w.Node.Name]++
		}
		for _, w := range workers {
			if counts[w.Node.Name] > counts[node] {
				node = w.Node.Name
			}
		}
	}
	for _, w := range workers {
		if w.Node.is(node) {
			on = append(on, w)
		} else {
			others = append(others, w)
		}
	}
	return on, others
}

// GPUsByNode maps the name of each of the workers' nodes to their GPUs there, in order.
func GPUsByNode(workers []*Worker) map[string][]string {
	gpus := map[string][]string{}
	for _, w := range workers {
		gpus[w.Node.Name] = append(gpus[w.Node.Name], w.GPUs...)
	}
	for node, ids := range gpus {
		slices.SortFunc(ids, compareGPUs)
		gpus[node] = slices.Compact(ids)
	}
	return gpus
}

// compareGPUs puts 2 before 10. UUIDs, which are all as long, go by their text.
func compareGPUs(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }
