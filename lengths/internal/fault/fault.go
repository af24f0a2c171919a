// Package fault has the limits on input, and the errors that all readers share.
package fault

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// Limits on input. Each is far above what a real dataset needs.
const (
	MaxRows     = math.MaxInt32
	MaxLength   = math.MaxInt32
	MaxRowBytes = 256 << 20 // of text: ten million tokens with their mask and labels
	MaxNesting  = 1000      // of JSON values

	MaxKeptTokens = 1 << 24 // in a row whose tokens may be kept; the planner takes no longer sample
)

const fixCopy = "copy or write the file again"

// Errors that several formats share.
var (
	ErrTooManyRows = hint.With(fmt.Errorf("more than %d rows", MaxRows),
		"read the dataset in parts")
	ErrRowTooLarge = hint.With(fmt.Errorf("a row of more than %d MiB", MaxRowBytes>>20),
		"check that the file has one sample a row, or save it as Parquet")
	ErrTooManyTokens = hint.With(fmt.Errorf("a row of more than %d tokens", MaxKeptTokens),
		"check that the file has one sample a row, or give only the rows' lengths")
	ErrCut = hint.With(errors.New("the file is cut short"), fixCopy)
)

// Damaged reports that a file breaks the rules of its format.
func Damaged(format string, args ...any) error {
	return hint.With(fmt.Errorf("the file is damaged: "+format, args...), fixCopy)
}

// OfRead explains an error from a stream that should have had more to give.
func OfRead(err error) error {
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return ErrCut
	case hint.Of(err) != "":
		return err
	}
	return hint.With(fmt.Errorf("cannot read on: %w", err), fixCopy)
}

// Excerpt quotes the start of some text for a message.
func Excerpt(text []byte) string {
	const most = 40
	if len(text) > most {
		return strconv.Quote(string(text[:most])) + "..."
	}
	return strconv.Quote(string(text))
}

// OfOpen drops the path from a system error, since every message starts with it.
func OfOpen(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return hint.With(err, "check the path and its permissions")
}

// Listed joins names for a message.
func Listed(names []string) string {
	const most = 12
	if len(names) == 0 {
		return "none"
	}
	quoted := make([]string, min(len(names), most))
	for i := range quoted {
		quoted[i] = Excerpt([]byte(names[i]))
	}
	if len(names) > most {
		quoted = append(quoted, fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(quoted, ", ")
}

// A Placed error is about one row of a block, or one line in a file of lines.
type Placed struct {
	error
	Offset int // from the start of the block
}

func (p Placed) Unwrap() error { return p.error }

// At places err, which may be nil.
func At(offset int, err error) error {
	if err == nil {
		return nil
	}
	return Placed{err, offset}
}

// OfLibrary explains an error of a format's library.
func OfLibrary(err error) error {
	if hint.Of(err) != "" {
		return err
	}
	return Damaged("%v", err)
}

// Unsupported reports a valid but rare feature.
func Unsupported(format string, args ...any) error {
	return hint.With(hint.Errorf(format+" is not supported", args...),
		"save the data again with pyarrow or datasets, in their default settings")
}
