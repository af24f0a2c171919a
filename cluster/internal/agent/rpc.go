package agent

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"
)

// The procedures of an agent. A function host has only Call.
var (
	// Attach holds the agent for its driver: when the stream ends, so does the agent.
	Attach = Stream[Peers, Done]{"/agent/Attach"}
	// Stop returns once every process that the agent started is dead, and lets no more start.
	Stop = Unary[Done, Done]{"/agent/Stop"}
	// Kill is Stop for an agent that is to run more commands.
	Kill = Unary[Done, Done]{"/agent/Kill"}
	// Signal signals a command, if it still runs.
	Signal = Unary[Notice, Done]{"/agent/Signal"}
	// Run runs a command. Ending the stream kills it.
	Run = Stream[Command, Event]{"/agent/Run"}
	// Call calls a function in a worker's function host, which the first call starts.
	Call = Unary[Invocation, Outcome]{"/agent/Call"}
	// ReservePort reserves a TCP port that is free on all interfaces: the given one, or any for 0.
	ReservePort = Unary[int, int]{"/agent/ReservePort"}
)

// Done is a message with no content, which gob cannot express with a struct.
type Done bool

// Peers are the keys of all of the job's agents.
type Peers []PublicKey

// A Command is a process to run.
type Command struct {
	Args []string
	Env  []string // added to the agent's
	Dir  string

	Private *Private
}

// A Notice is a signal for a command.
type Notice struct {
	PID    int
	Signal string // by name, since the driver's system may number them otherwise
	Group  bool
}

// An Event is the start of a command, some of its output or, last of all, its exit.
type Event struct {
	PID            int
	Stdout, Stderr []byte
	Pipe           string // of its private directory, which got Data
	Data           []byte
	Exit           Exit
}

// An Exit says how a process ended, or why it did not start.
type Exit struct {
	Code   int    // as a shell would report it
	Reason string // empty for success

	NotStarted bool // whether the program never ran
}

// An Invocation is a call of a function on a worker.
type Invocation struct {
	Worker   int
	Env      []string // for the worker's function host
	Function string
	Argument []byte
}

// An Outcome is a function's result, its error, or the end of the process that it ran in.
type Outcome struct {
	Result []byte
	Error  string
	Died   *Exit
}

// An Endpoint is an agent as a client sees it.
type Endpoint struct {
	Client *http.Client
	URL    string
}

// A Unary procedure has one answer.
type Unary[In, Out any] struct{ path string }

// Do calls the procedure. An error is the handler's if [Refused] says so, and else the link's.
func (p Unary[In, Out]) Do(ctx context.Context, to Endpoint, in In) (out Out, err error) {
	client := connect.NewClient[In, Out](to.Client, to.URL+p.path, withGob, noGzip)
	response, err := client.CallUnary(ctx, connect.NewRequest(&in))
	if err != nil {
		return out, err
	}
	return *response.Msg, nil
}

func (p Unary[In, Out]) handle(mux *http.ServeMux, f func(context.Context, In) (Out, error)) {
	mux.Handle(p.path, connect.NewUnaryHandler(p.path, func(ctx context.Context, r *connect.Request[In]) (*connect.Response[Out], error) {
		out, err := f(ctx, *r.Msg)
		return connect.NewResponse(&out), err
	}, withGob))
}

// A Stream procedure has any number of answers.
type Stream[In, Out any] struct{ path string }

// Do calls the procedure, and each with its answers until that returns an error.
func (p Stream[In, Out]) Do(ctx context.Context, to Endpoint, in In, each func(Out) error) error {
	ctx, cancel := context.WithCancel(ctx)
	client := connect.NewClient[In, Out](to.Client, to.URL+p.path, withGob, noGzip)
	stream, err := client.CallServerStream(ctx, connect.NewRequest(&in))
	if err != nil {
		cancel()
		return err
	}
	defer stream.Close()
	defer cancel() // first, or Close would wait for the rest of the stream
	for stream.Receive() {
		if err := each(*stream.Msg()); err != nil {
			return err
		}
	}
	return stream.Err()
}

func (p Stream[In, Out]) handle(mux *http.ServeMux, f func(context.Context, In, func(Out) error) error) {
	mux.Handle(p.path, connect.NewServerStreamHandler(p.path, func(ctx context.Context, r *connect.Request[In], s *connect.ServerStream[Out]) error {
		return f(ctx, *r.Msg, func(out Out) error { return s.Send(&out) })
	}, withGob))
}

var noGzip = connect.WithAcceptCompression("gzip", nil, nil)

// Refused reports whether an error is an agent's answer, and not a failure to reach it.
func Refused(err error) bool { return connect.IsWireError(err) }

// Cause strips the RPC layer's wording from an error.
func Cause(err error) error {
	if e, ok := errors.AsType[*connect.Error](err); ok && e.Unwrap() != nil {
		return e.Unwrap()
	}
	return err
}
