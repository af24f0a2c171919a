// Package hint makes errors that suggest a fix, and that each caller can put in its own words.
//
// An error says what is wrong and where, and its fix says what to do. Neither spells out an
// option, since that is a field to a Go program, a flag to the command and a keyword to Python.
// They name it in braces, and it stays an [Option] until the message is printed:
//
//	hint.With(hint.Errorf("{MaxTokens} is only %d", n), "raise it, or choose {TooLong=drop|split}")
package hint

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

type worded struct {
	error
	text Text
}

func (w worded) Error() string { return w.text.String() }
func (w worded) Unwrap() error { return w.error }

// Errorf is [fmt.Errorf] for a message with terms, in the form that [Textf] takes.
func Errorf(format string, args ...any) error {
	return worded{fmt.Errorf(format, args...), Textf(format, args...)}
}

type hinted struct {
	error
	fix Text
}

func (h hinted) Unwrap() error { return h.error }

// With returns err with a fix attached, which may have terms. Its message stays the same.
func With(err error, format string, args ...any) error {
	return hinted{err, Textf(format, args...)}
}

// Fix returns the outermost fix attached to err, or nil if it has none.
func Fix(err error) Text {
	h, _ := errors.AsType[hinted](err)
	return h.fix
}

// Of is [Fix] in the words of a Go program.
func Of(err error) string { return Fix(err).String() }

// Message returns the message of err with its terms, however it has been wrapped or joined.
// An error type of another package keeps its terms by having a method Text() [Text].
func Message(err error) Text {
	var causes []error
	switch e := err.(type) { //nolint:errorlint // this walks the chain itself
	case worded:
		return e.text
	case interface{ Text() Text }:
		return e.Text()
	case interface{ Unwrap() error }:
		causes = []error{e.Unwrap()}
	case interface{ Unwrap() []error }:
		causes = e.Unwrap()
	}

	var text Text
	rest := err.Error()
	for _, cause := range causes {
		if cause == nil {
			continue
		}
		if before, after, found := strings.Cut(rest, cause.Error()); found {
			var between any = before
			if before == "\n" { // as errors.Join has it
				between = Break
			}
			text, rest = slices.Concat(text, Text{between}, Message(cause)), after
		}
	}
	return append(text, rest)
}
