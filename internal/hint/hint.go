// Package hint attaches a suggested fix to an error. The error says what is wrong
// and where; the hint says what to do, and may name command-line flags.
package hint

import (
	"errors"
	"fmt"
)

type hinted struct {
	error
	fix string
}

func (h hinted) Unwrap() error { return h.error }

// With returns err with a fix attached. Its message stays the same.
func With(err error, format string, args ...any) error {
	return hinted{err, fmt.Sprintf(format, args...)}
}

// Of returns the outermost fix attached to err, or "" if it has none.
func Of(err error) string {
	h, _ := errors.AsType[hinted](err)
	return h.fix
}
