package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Exit codes that shells use.
const (
	codeCannotRun = 126
	codeNotFound  = 127
	codeSignal    = 128
)

func (s *server) run(ctx context.Context, c Command, send func(Event) error) error {
	var mu sync.Mutex
	sendLocked := func(e Event) {
		mu.Lock()
		defer mu.Unlock()
		_ = send(e) // if the driver is gone, ctx says so
	}
	removePrivate := func() {}
	if c.Private != nil {
		// A node with no room for the directory still runs the command.
		added, remove, err := c.Private.create(append(os.Environ(), c.Env...), func(pipe string, b []byte) { sendLocked(Event{Pipe: pipe, Data: b}) })
		s.privates.Add(1)
		if removePrivate = sync.OnceFunc(func() { remove(); s.privates.Add(-1) }); err == nil {
			c.Env = append(c.Env, added...)
		}
		defer removePrivate()
	}
	p, err := s.spawn(c, nil,
		func(b []byte) { sendLocked(Event{Stdout: b}) },
		func(b []byte) { sendLocked(Event{Stderr: b}) })
	if err != nil {
		return send(Event{Exit: exitOfError(err)})
	}
	defer context.AfterFunc(ctx, func() { s.family.kill(p.child) })()
	sendLocked(Event{PID: p.pid})
	exit := p.wait()
	removePrivate()
	s.holdIfEnding(ctx)
	return send(Event{Exit: exit})
}

func (s *server) signal(_ context.Context, n Notice) (Done, error) {
	number := unix.SignalNum(n.Signal)
	if number == 0 {
		return false, fmt.Errorf("there is no signal %q", n.Signal)
	}
	s.family.signal(n.PID, number, n.Group)
	return true, nil
}

// holdIfEnding keeps back the news of a death that the agent's own end has caused. The driver
// then sees that end, and does not blame the command.
func (s *server) holdIfEnding(ctx context.Context) {
	if s.family.ended.Load() {
		<-ctx.Done()
	}
}

// A process is a child whose output is being passed on.
type process struct {
	*child
	outputs [2]*output
	fuse    *os.File
}

// spawn starts a command as the leader of a process group. A socket, if given, is descriptor 3.
func (s *server) spawn(c Command, socket *os.File, stdout, stderr func([]byte)) (*process, error) {
	cmd := exec.Cmd{Env: append(os.Environ(), c.Env...)}
	if c.Dir != "" {
		if info, err := os.Stat(c.Dir); err != nil || !info.IsDir() {
			return nil, fmt.Errorf("there is no directory %s to run in", c.Dir)
		}
		dir, err := filepath.Abs(c.Dir)
		if err != nil {
			return nil, err
		}
		cmd.Env = append(cmd.Env, "PWD="+dir)
	}
	if visible := lookUp(c.Env, "CUDA_VISIBLE_DEVICES"); visible != "" && os.Getenv("HIP_VISIBLE_DEVICES") != "" {
		cmd.Env = append(cmd.Env, "HIP_VISIBLE_DEVICES="+visible) // which ROCm prefers
	}
	env := cmd.Environ() // the last value of each name
	path, err := lookPath(c.Args[0], env)
	if err != nil {
		return nil, err
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	defer null.Close()

	p, files := new(process), []*os.File{null, nil, nil, socket}
	for i, pass := range []func([]byte){stdout, stderr} {
		if p.outputs[i], files[1+i], err = newOutput(pass); err != nil {
			return nil, err
		}
		defer files[1+i].Close()
	}
	fuse, held, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer fuse.Close()
	attr := &os.ProcAttr{Dir: c.Dir, Env: env, Files: append(files, fuse), Sys: groupLeader()}
	if p.child, err = s.family.start(path, c.Args, attr); err != nil {
		held.Close()
		return nil, err
	}
	p.fuse = held
	armFuse(fuse, p.pid)
	return p, nil
}

// wait returns once the process has ended and all that it wrote has been passed on.
func (p *process) wait() Exit {
	status := <-p.exited
	p.fuse.Close()
	for _, output := range p.outputs {
		output.finish()
	}
	switch {
	case status.Signaled():
		return Exit{Code: codeSignal + int(status.Signal()), Reason: "was killed by " + unix.SignalName(status.Signal())}
	case status.ExitStatus() != 0:
		return Exit{Code: status.ExitStatus(), Reason: fmt.Sprintf("exited with status %d", status.ExitStatus())}
	}
	return Exit{}
}

func exitOfError(err error) Exit {
	code := codeCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		code = codeNotFound
	}
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err
	}
	return Exit{Code: code, Reason: "could not start: " + err.Error(), NotStarted: true}
}

// lookPath finds a program by the command's own PATH, which exec.LookPath cannot.
func lookPath(name string, env []string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, dir := range filepath.SplitList(lookUp(env, "PATH")) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(dir) {
			return path, nil
		}
	}
	return "", exec.ErrNotFound
}
