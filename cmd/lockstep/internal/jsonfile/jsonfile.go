// Package jsonfile reads the JSON files that people write, and says where they are wrong.
//
// A file may be UTF-8 or, with a byte-order mark, UTF-16, and may be compressed with gzip.
// Decoding follows encoding/json/v2, so a name that appears twice in an object is an error and
// values nest 10,000 deep at most. Field names match in any case. An int or int64 takes a whole
// number however it is spelled (34, 34.0, 3.4e1, "34"), and refuses null.
package jsonfile

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/go-json-experiment/json"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/text"
)

// maxBytes is the limit on a file's text.
const maxBytes = 256 << 20

var errTooLarge = hint.With(fmt.Errorf("larger than the limit of %d MiB", maxBytes>>20), "check that this is the right file")

// A Format describes a kind of file.
type Format struct {
	Example string // a short valid file, which hints show
	Strict  bool   // refuse the fields that the Go type lacks, instead of ignoring them
}

// A File is the text that a value was decoded from, kept to place errors that are found later.
type File struct {
	Name string // the path, or "standard input"
	text []byte
}

// Read decodes the file at path, or stdin if the path is "-", into what value points to.
func (f Format) Read(path string, stdin io.Reader, value any) (*File, error) {
	if path == "-" {
		return f.Decode("standard input", stdin, value)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, readError(path, err)
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > maxBytes {
		return nil, readError(path, errTooLarge)
	}
	return f.Decode(path, file, value)
}

// Decode is like [Format.Read] for a stream, which errors call by the given name.
func (f Format) Decode(name string, r io.Reader, value any) (*File, error) {
	text, err := readText(r)
	if err != nil {
		return nil, readError(name, err)
	}
	file := &File{name, text}
	err = json.Unmarshal(text, value,
		json.WithUnmarshalers(wholeNumbers), json.MatchCaseInsensitiveNames(true), json.RejectUnknownMembers(f.Strict))
	if err != nil {
		return nil, f.explain(file, err)
	}
	return file, nil
}

func readText(r io.Reader) ([]byte, error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		var err error
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, err
		}
	}
	data, err := io.ReadAll(io.LimitReader(text.Decode(r), maxBytes+1))
	if len(data) > maxBytes {
		return nil, errTooLarge
	}
	return bytes.TrimRight(data, " \t\r\n\x1a"), err // DOS programs end a file with ^Z
}

func readError(name string, err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	if hint.Of(err) == "" {
		err = hint.With(err, "give the path of a whole, readable JSON file, or - for standard input")
	}
	return fmt.Errorf("%s: %w", name, err)
}
