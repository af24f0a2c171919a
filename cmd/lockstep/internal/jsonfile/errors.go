package jsonfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/lockstep/lockstep/internal/hint"
)

// At puts file:line:column before err, for the value that a path of field names and list indices
// leads to: At(err, "tasks", 3). If the file has only the start of the path, that is the place.
func (f *File) At(err error, path ...any) error {
	var steps []string
	for _, step := range path {
		steps = append(steps, fmt.Sprint(step))
	}
	return hint.Errorf("%s%w", hint.Place(f.place(f.find(steps))), err)
}

// find returns the offset of the last value along the path that exists.
func (f *File) find(path []string) int {
	dec := jsontext.NewDecoder(bytes.NewBuffer(f.text))
	offset := 0
	for _, step := range path {
		if !enter(dec, step) {
			break
		}
		offset = int(dec.InputOffset())
	}
	return len(f.text) - len(bytes.TrimLeft(f.text[offset:], " \t\r\n,:"))
}

// enter moves the decoder from the start of an object or list to just before one of its values.
func enter(dec *jsontext.Decoder, step string) bool {
	open, err := dec.ReadToken()
	kind := open.Kind()
	if err != nil || kind != '{' && kind != '[' {
		return false
	}
	for i := 0; dec.PeekKind() != ']' && dec.PeekKind() != '}'; i++ {
		name := strconv.Itoa(i)
		if kind == '{' {
			token, err := dec.ReadToken()
			if err != nil {
				return false
			}
			name = token.String()
		}
		if strings.EqualFold(name, step) {
			return true
		}
		if dec.SkipValue() != nil {
			return false
		}
	}
	return false
}

func (f *File) place(offset int) string {
	before := f.text[:min(offset, len(f.text))]
	line := before[bytes.LastIndexByte(before, '\n')+1:]
	return fmt.Sprintf("%s:%d:%d", f.Name, 1+bytes.Count(before, []byte("\n")), 1+utf8.RuneCount(line))
}

// explain rewords a decoder's error for someone who knows the file and not the Go types.
func (f Format) explain(file *File, err error) error {
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		err = fmt.Errorf("%s: %w", file.place(int(syntax.ByteOffset)), syntaxCause(file.text, syntax))
	} else if meaning, ok := errors.AsType[*json.SemanticError](err); ok {
		path := slices.Collect(meaning.JSONPointer.Tokens())
		err = fmt.Errorf("%s: %s%w", file.place(file.find(path)), breadcrumb(path), semanticCause(meaning))
	} else {
		err = fmt.Errorf("%s: %w", file.Name, err)
	}
	if hint.Of(err) == "" && f.Example != "" {
		err = hint.With(err, "the file should look like %s", f.Example)
	}
	return err
}

func syntaxCause(text []byte, err *jsontext.SyntacticError) error {
	switch {
	case len(text) == 0:
		return errors.New("the file is empty")
	case errors.Is(err, jsontext.ErrDuplicateName):
		return hint.With(fmt.Errorf("%.80q appears twice in one object", err.JSONPointer.LastToken()), "remove or rename one of them")
	case errors.Is(err, io.ErrUnexpectedEOF):
		return hint.With(errors.New("the file ends in the middle of a value"), "check that it was written and copied whole")
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return hint.With(errors.New("this is not UTF-8 text"), "save the file as JSON in UTF-8")
	case strings.Count(string(err.JSONPointer), "/") >= 10000:
		return errors.New("values nest deeper than the limit of 10,000")
	case bytes.HasPrefix(text[min(int(err.ByteOffset), len(text)):], []byte("{")) && err.JSONPointer == "":
		return errors.New("a second value follows the first, as in JSON Lines")
	}
	return hint.With(fmt.Errorf("not JSON: %w", err.Err), "JSON has double quotes, commas only between values, and no comments or NaN")
}

func semanticCause(err *json.SemanticError) error {
	switch {
	case errors.Is(err, json.ErrUnknownName):
		return errors.New("no such field")
	case err.Err != nil || err.GoType == nil:
		return cmp.Or(err.Err, errors.New("not a valid value"))
	}
	expected := "a number"
	switch err.GoType.Kind() {
	case reflect.Struct, reflect.Map:
		expected = "an object"
	case reflect.Slice, reflect.Array:
		expected = "a list"
	case reflect.String:
		expected = "a string"
	case reflect.Bool:
		expected = "true or false"
	}
	return fmt.Errorf("expected %s, found %s", expected, kindNames[err.JSONKind])
}

// breadcrumb spells a path as tasks[3].cost, followed by a colon unless it is empty.
func breadcrumb(path []string) string {
	var b strings.Builder
	for _, step := range path {
		if _, err := strconv.Atoi(step); err == nil {
			fmt.Fprintf(&b, "[%s]", step)
		} else if quoted := fmt.Sprintf("%.80q", step); quoted[1:len(quoted)-1] != step || strings.Contains(step, ".") {
			fmt.Fprintf(&b, "[%s]", quoted)
		} else {
			fmt.Fprintf(&b, ".%s", step)
		}
	}
	if b.Len() == 0 {
		return ""
	}
	return strings.TrimPrefix(b.String(), ".") + ": "
}
