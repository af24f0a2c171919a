// Package serve answers the Python package, over a pipe.
//
// A request and an answer are each a line of JSON, followed by as many bytes as its "size" says.
// The bytes are a planner's input or its plan, so no file is needed. Errors and warnings are lists
// of strings and terms, such as ["raise ", {"option": "MaxTokens"}], for Python to word.
package serve

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/internal/hint"
)

// protocol changes whenever a request or an answer does.
const protocol = 2

type request struct {
	Protocol int             `json:"protocol"`
	Call     string          `json:"call"`
	Options  json.RawMessage `json:"options"` // by the names of the planner's fields
	Size     int64           `json:"size"`
}

type answer struct {
	Protocol int       `json:"protocol"`
	Error    []any     `json:"error,omitempty"`
	Hint     []any     `json:"hint,omitempty"`
	Warnings []warning `json:"warnings,omitempty"`
	TooLong  *tooLong  `json:"too_long,omitempty"`
	Result   any       `json:"result,omitempty"`
	Size     counter   `json:"size"`
}

type warning struct {
	About string `json:"about"`
	Text  []any  `json:"text"`
}

// An exchange is one request, and what a call makes of it.
type exchange struct {
	options  json.RawMessage
	input    *io.LimitedReader
	output   bytes.Buffer
	stream   func(io.Writer) error // in place of an output too large to hold; it runs twice
	warnings []report.Warning
	result   any // what the answer says in JSON, beside its output
}

// Serve answers requests until there are no more.
func Serve(in io.Reader, out io.Writer) error {
	requests := bufio.NewReader(in)
	for {
		line, err := requests.ReadBytes('\n')
		if errors.Is(err, io.EOF) && len(line) == 0 {
			return nil
		}
		var r request
		if err := json.Unmarshal(line, &r); err != nil {
			return fmt.Errorf("reading a request: %w", err)
		}
		if r.Protocol != protocol { // so nothing else in it can be trusted
			return json.NewEncoder(out).Encode(answer{Protocol: protocol})
		}

		x := exchange{options: r.Options, input: &io.LimitedReader{R: requests, N: r.Size}}
		failure := fmt.Errorf("there is no call %q", r.Call)
		if call, ok := calls[r.Call]; ok {
			failure = call(&x)
		}
		if _, err := io.Copy(io.Discard, x.input); err != nil {
			return err
		}
		if err := x.answer(out, failure); err != nil {
			return err
		}
	}
}

func (x *exchange) answer(out io.Writer, failure error) error {
	a := answer{Protocol: protocol, Result: x.result}
	if failure != nil {
		a.Error, a.Hint = parts(hint.Message(failure)), parts(hint.Fix(failure))
		a.TooLong, a.Result = describeTooLong(failure), nil
		x.output.Reset()
	}
	for _, w := range x.warnings {
		a.Warnings = append(a.Warnings, warning{w.About, parts(w.Text)})
	}
	if err := x.write(&a.Size); err != nil {
		return err
	}
	if err := json.NewEncoder(out).Encode(a); err != nil {
		return err
	}
	return x.write(out)
}

func (x *exchange) write(w io.Writer) error {
	if x.stream != nil {
		return x.stream(w)
	}
	_, err := w.Write(x.output.Bytes())
	return err
}

// A counter counts the bytes that are written to it.
type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func parts(text hint.Text) (parts []any) {
	for _, part := range text {
		switch term := part.(type) {
		case hint.Option:
			parts = append(parts, map[string]any{"option": term})
		case hint.Choice:
			parts = append(parts, map[string]any{"option": term.Option, "values": term.Values})
		case hint.Row:
			parts = append(parts, map[string]any{"row": term})
		case hint.Place: // in a file that the caller never saw
		default:
			parts = append(parts, hint.Text{part}.Word(hint.Term.String))
		}
	}
	return parts
}
