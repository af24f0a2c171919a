package agent

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"runtime/debug"
	"strings"
)

// Functions finds a function by name, or returns nil. Arguments and results are encoded.
type Functions func(name string) func(ctx context.Context, argument []byte) ([]byte, error)

// host is the main function of a function host: a process for one worker's calls, so that they
// have its environment and its state, and a crash takes down nothing else.
func host(functions Functions) error {
	listener, err := listenOn(os.NewFile(3, "agent"))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	Call.handle(mux, func(ctx context.Context, in Invocation) (out Outcome, _ error) {
		defer func() {
			if cause := recover(); cause != nil {
				out.Error = fmt.Sprintf("panic: %v\n%s", cause, debug.Stack())
			}
		}()
		f := functions(in.Function)
		if f == nil {
			return Outcome{Error: "the program on this node has no such function; register it before calling Init"}, nil
		}
		result, err := f(ctx, in.Argument)
		if err != nil {
			return Outcome{Error: err.Error()}, nil
		}
		return Outcome{Result: result}, nil
	})
	return newServer(nil, mux, 0).Serve(listener)
}

// A functionHost is the agent's view of one. It is not restarted, as its state would be lost
// in silence.
type functionHost struct {
	Endpoint
	kill func()
	dead chan struct{}
	exit Exit
}

func (s *server) call(ctx context.Context, in Invocation) (Outcome, error) {
	h, err := s.hostFor(in)
	if err != nil {
		return Outcome{}, err
	}
	out, err := Call.Do(ctx, h.Endpoint, in)
	if err == nil || ctx.Err() != nil {
		return out, err
	}
	h.kill() // in case it only broke the connection
	<-h.dead
	s.holdIfEnding(ctx)
	return Outcome{Died: &h.exit}, nil
}

func (s *server) hostFor(in Invocation) (*functionHost, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.hosts[in.Worker]; h != nil {
		return h, nil
	}
	self, err := executable()
	if err != nil {
		return nil, err
	}
	conn, socket, err := SocketPair()
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	var last tail
	p, err := s.spawn(Command{Args: []string{self, asHost}, Env: in.Env}, socket, func([]byte) {}, last.add)
	if err != nil {
		conn.Close()
		return nil, err
	}

	h := &functionHost{
		Endpoint: Endpoint{NewClient(nil, Once(conn), 0), "http://functions"},
		kill:     func() { s.family.kill(p.child) },
		dead:     make(chan struct{}),
	}
	go func() {
		defer close(h.dead)
		if h.exit = p.wait(); h.exit.Reason == "" {
			h.exit.Reason = "exited"
		}
		if text := strings.TrimSpace(string(last)); text != "" {
			h.exit.Reason += ", after printing:\n" + text
		}
	}()
	s.hosts[in.Worker] = h
	return h, nil
}

// A tail keeps the end of some output.
type tail []byte

func (t *tail) add(b []byte) {
	const keep = 4 << 10
	*t = append(*t, b...)
	*t = (*t)[max(0, len(*t)-keep):]
}
