package cluster

import (
	"bytes"
	"context"
	"encoding/gob"
	"fmt"
	"sync"

	"github.com/lockstep/lockstep/cluster/internal/agent"
)

// A Func is a Go function that can be called on workers.
type Func[In, Out any] struct{ name string }

type encodedFunc = func(context.Context, []byte) ([]byte, error)

var functions sync.Map // of encodedFunc, by name

// Register names a function so that every process of this program knows it. Call it before
// [Init], as the initializer of a package-level variable. It panics if the name is taken.
//
// Arguments and results travel by encoding/gob. Each worker runs its calls in a process of its
// own, which starts with the first, so package-level variables are that worker's state.
func Register[In, Out any](name string, f func(context.Context, In) (Out, error)) Func[In, Out] {
	encoded := func(ctx context.Context, argument []byte) ([]byte, error) {
		in, err := decode[In](argument)
		if err != nil {
			return nil, err
		}
		out, err := f(ctx, in)
		if err != nil {
			return nil, err
		}
		return encode(out)
	}
	if _, taken := functions.LoadOrStore(name, encoded); taken {
		panic(fmt.Sprintf("cluster: two functions are registered as %q", name))
	}
	return Func[In, Out]{name}
}

func findFunction(name string) encodedFunc {
	found, _ := functions.Load(name)
	f, _ := found.(encodedFunc)
	return f
}

// Call runs the function on a worker. Its context there ends with ctx. An error or a panic comes
// back as text. If the worker's process dies, this call and all later ones give an [*ExitError].
func (f Func[In, Out]) Call(ctx context.Context, w *Worker, in In) (out Out, err error) {
	argument, err := encode(in)
	if err != nil {
		return out, fmt.Errorf("%s: %w", f.name, err)
	}
	var outcome agent.Outcome
	err = w.link.do(ctx, func(ctx context.Context) (err error) {
		outcome, err = agent.Call.Do(ctx, w.link.Endpoint, agent.Invocation{Worker: w.number, Env: w.env, Function: f.name, Argument: argument})
		return err
	})
	switch {
	case err != nil:
		return out, err
	case outcome.Died != nil:
		return out, &ExitError{w, outcome.Died.Code, "the process for its functions " + outcome.Died.Reason, outcome.Died.NotStarted}
	case outcome.Result == nil:
		return out, fmt.Errorf("%v: %s: %s", w, f.name, outcome.Error)
	}
	return decode[Out](outcome.Result)
}

// A box lets gob carry what it cannot at the top level: nil pointers and empty structs.
type box[T any] struct{ Value T }

func encode[T any](value T) ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(box[T]{value})
	return b.Bytes(), err
}

func decode[T any](data []byte) (T, error) {
	var b box[T]
	err := gob.NewDecoder(bytes.NewReader(data)).Decode(&b)
	return b.Value, err
}
