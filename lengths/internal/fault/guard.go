package fault

import (
	"runtime"
	"strings"
)

// Guard is deferred to turn a library's panic into an error: Parquet's and Arrow's decoders leave
// some of a file's offsets to bounds checks. A panic in Lockstep's own code is a bug, and goes on.
func Guard(err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	if raisedByUs() {
		panic(cause)
	}
	*err = Damaged("%v", cause)
}

// raisedByUs looks below the panic that is being handled, past the standard library.
func raisedByUs() bool {
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers)]) // from Guard's caller
	for {
		frame, more := frames.Next()
		if path, ok := strings.CutPrefix(frame.Function, "github.com/"); ok || !more {
			return !ok || strings.HasPrefix(path, "lockstep/lockstep/")
		}
	}
}
