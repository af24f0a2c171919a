package jsonfile

import (
	"bytes"
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/lockstep/lockstep/internal/hint"
)

type sample struct {
	Sizes map[string]int64 `json:"sizes"`
	Names []Name           `json:"names"`
	Count *int             `json:"count"`
}

var format = Format{Example: `{"names": ["a"]}`}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "{\n\"sizes\": {\"é\": 3400},\n\"names\": [\"7\"]\n}\n"
	wide := func(order unicode.Endianness) string {
		text, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(clean)
		return text
	}
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	w.Write([]byte(clean)) //nolint:errcheck // into memory
	w.Close()

	want := sample{Sizes: map[string]int64{"é": 3400}, Names: []Name{"7"}}
	for _, text := range []string{
		clean, "\ufeff" + clean, clean + "\x1a", wide(unicode.LittleEndian), wide(unicode.BigEndian), zipped.String(),
		strings.ReplaceAll(clean, "\n", "\r\n"),
		strings.Replace(clean, "3400", "3400.0", 1),
		strings.Replace(clean, "3400", "3.4E+03", 1),
		strings.Replace(clean, "3400", `"3400"`, 1),
		strings.Replace(clean, `"7"`, "7.0", 1),
		strings.Replace(clean, `"names"`, `"count": null, "note": [1], "Names"`, 1),
	} {
		var got sample
		if _, err := format.Read("-", strings.NewReader(text), &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}

func TestErrorsNameThePlace(t *testing.T) {
	for text, want := range map[string]string{
		"":                                 "f:1:1: the file is empty",
		`[1]`:                              "f:1:1: expected an object, found a list",
		`{"names": ["a"`:                   "f:1:15: the file ends in the middle of a value",
		"{\n \"names\": \"a\"}":            "f:2:11: names: expected a list, found a string",
		`{"names": ["é", null]}`:           "f:1:17: names[1]: expected a string or a whole number, found null",
		`{"sizes": {"a.b": 1.5}}`:          `f:1:19: sizes["a.b"]: 1.5 is not a whole number`,
		`{"sizes": {"a": null}}`:           "f:1:17: sizes.a: expected a whole number, found null",
		`{"sizes": {"a": "1.000"}}`:        `f:1:17: sizes.a: expected a whole number, found "1.000"`,
		`{"count": 1e30}`:                  "f:1:11: count: 1e30 does not fit in 64 bits",
		`{"count": 1e999999999}`:           "f:1:11: count: expected a whole number, found 1e999999999",
		`{"sizes": {"a": 1, "a": 2}}`:      `f:1:20: "a" appears twice in one object`,
		"{}\n{}":                           "f:2:1: a second value follows the first",
		`{'names': []}`:                    "f:1:2: not JSON",
		"{\"names\": [\"\xe9\"]}":          "f:1:13: this is not UTF-8 text",
		`{"x":` + strings.Repeat("[", 1e5): "values nest deeper than the limit",
	} {
		_, err := format.Decode("f", strings.NewReader(text), new(sample))
		if err == nil || !strings.Contains(err.Error(), want) || hint.Of(err) == "" {
			t.Errorf("%.40q gave %.200v with hint %q, want %s", text, err, hint.Of(err), want)
		}
	}
}

func TestStrictRefusesUnknownFields(t *testing.T) {
	_, err := Format{Strict: true}.Decode("f", strings.NewReader(`{"nmaes": []}`), new(sample))
	if want := "f:1:11: nmaes: no such field"; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestAt(t *testing.T) {
	file, err := format.Decode("f", strings.NewReader("{\"names\": [\n  \"a\",\n  \"b\"]}"), new(sample))
	if err != nil {
		t.Fatal(err)
	}
	for want, path := range map[string][]any{"f:3:3: bad": {"names", 1}, "f:1:11: bad": {"names", 2}, "f:1:1: bad": {"sizes"}} {
		if got := file.At(errors.New("bad"), path...).Error(); got != want {
			t.Errorf("At(%v) = %s, want %s", path, got, want)
		}
	}
}

func TestOversizedFileIsNotRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sparse.json")
	if err := errors.Join(os.WriteFile(path, nil, 0o666), os.Truncate(path, maxBytes+1)); err != nil {
		t.Fatal(err)
	}
	if _, err := format.Read(path, nil, new(sample)); err == nil || !strings.Contains(err.Error(), "limit of 256 MiB") {
		t.Errorf("got %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(`{"sizes": {"a": 3.4e1}, "names": [1, "b"], "count": "2"}`))
	f.Add([]byte("\xff\xfe{\x00}\x00"))
	f.Fuzz(func(t *testing.T, text []byte) {
		file, err := format.Decode("f", bytes.NewReader(text), new(sample))
		if err == nil {
			err = file.At(hint.With(errors.New("bad"), "fix"), "names", 1)
		}
		if !strings.HasPrefix(err.Error(), "f:") || hint.Of(err) == "" {
			t.Errorf("%q has no place or no hint", err)
		}
	})
}
