package launch

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"

	"github.com/lockstep/lockstep/internal/hint"
)

// maxValues bounds what aliases can expand a file to.
const maxValues = 100_000

// A file reads typed values from YAML nodes, and keeps the first error. Its methods take nil for
// a key that is absent.
type file struct {
	name   string
	values int
	err    error
}

func (f *file) fail(at *yaml.Node, fix, format string, args ...any) {
	if f.err == nil {
		f.err = hint.With(fmt.Errorf("%s:%d: %s", f.name, at.Line, fmt.Sprintf(format, args...)), "%s", fix)
	}
}

var yamlPrefix = regexp.MustCompile(`^(?:yaml: )?(?:line (\d+): )?`)

// syntaxError rewords the YAML library's error as "name:line: cause".
func syntaxError(name string, err error) error {
	text := err.Error()
	if many, ok := errors.AsType[*yaml.TypeError](err); ok {
		text = many.Errors[0]
	}
	match := yamlPrefix.FindStringSubmatch(text)
	return fmt.Errorf("%s: %s", strings.TrimSuffix(name+":"+match[1], ":"), text[len(match[0]):])
}

var (
	tabIndent  = regexp.MustCompile(`^ *\t`).Match
	hardIndent = regexp.MustCompile(`^[ \t]*(?:-|[\w.-]+:)?\x{A0}`).Match
)

// checkEncoding finds what editors leave in a file that looks right. The library reads UTF-16.
func checkEncoding(name string, text []byte) error {
	return cmp.Or(
		findLine(name, text, func(line []byte) bool { return !utf8.Valid(line) }, "the text is not UTF-8", "save the file as UTF-8"),
		findLine(name, text, hardIndent, "the line has a no-break space, as text from a web page can", "type a plain space in its place"))
}

// findLine returns an error for the first line that is bad, or nil.
func findLine(name string, text []byte, bad func([]byte) bool, cause, fix string) error {
	if i := slices.IndexFunc(bytes.Split(text, []byte("\n")), bad); i >= 0 {
		return hint.With(fmt.Errorf("%s:%d: %s", name, i+1, cause), "%s", fix)
	}
	return nil
}

// follow returns what an alias stands for, or any other node itself.
func (f *file) follow(n *yaml.Node) *yaml.Node {
	if f.values++; f.values > maxValues {
		f.fail(n, "use fewer aliases", "the file has more than %d values", maxValues)
	}
	return cmp.Or(n.Alias, n)
}

// is reports whether there is a value of a kind to read, and fails if there is another.
func (f *file) is(n *yaml.Node, kind yaml.Kind, what, shape, fix string) bool {
	if n == nil || f.err != nil || n.ShortTag() == "!!null" {
		return false
	}
	if n.Kind != kind {
		f.fail(n, fix, "%s must be %s", what, shape)
	}
	return f.err == nil
}

// mapping returns the values by key, those of merged mappings included. A value that is itself
// a mapping or list gets the line of its key, which is the one that a person looks for.
func (f *file) mapping(n *yaml.Node, what string) map[string]*yaml.Node {
	if !f.is(n, yaml.MappingNode, what, "keys with values", "write 'key: value' on each line, with a space after the colon and no dash") {
		return nil
	}
	var decoded map[string]yaml.Node
	if err := n.Decode(&decoded); err != nil {
		f.err = hint.With(syntaxError(f.name, err), "give each key once, as plain text")
		return nil
	}
	values := map[string]*yaml.Node{}
	for key, value := range decoded {
		values[key] = new(*f.follow(&value))
	}
	for pair := range slices.Chunk(n.Content, 2) {
		if value := values[pair[0].Value]; value != nil {
			value.Line, value.Column = pair[0].Line, pair[0].Column
		}
	}
	return values
}

// fields is mapping for keys from a fixed set, which may be spelled with underscores.
// Keys that begin with "x-" are passed over, so that they can hold anchors.
func (f *file) fields(n *yaml.Node, what string, known ...string) map[string]*yaml.Node {
	values, fields := f.mapping(n, what), map[string]*yaml.Node{}
	for _, key := range inOrder(values) {
		switch name := strings.ReplaceAll(key, "_", "-"); {
		case strings.HasPrefix(key, "x-"):
		case !slices.Contains(known, name):
			f.fail(values[key], suggest(name, known), "%s has no key %q", what, key)
		case fields[name] != nil:
			f.fail(values[key], "give each key once", "%s has %s twice", what, name)
		default:
			fields[name] = values[key]
		}
	}
	return fields
}

// inOrder returns the keys as the file has them.
func inOrder(values map[string]*yaml.Node) []string {
	return slices.SortedFunc(maps.Keys(values), func(a, b string) int {
		return cmp.Or(values[a].Line-values[b].Line, values[a].Column-values[b].Column, strings.Compare(a, b))
	})
}

func suggest(word string, known []string) string {
	distance := func(to string) int { return levenshtein.ComputeDistance(strings.ToLower(word), to) }
	if len(known) > 0 && len(word) < 100 {
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
		if distance(nearest) <= 1+len(nearest)/5 {
			return fmt.Sprintf("did you mean %s?", nearest)
		}
	}
	return "choose from " + strings.Join(known, ", ")
}

func (f *file) list(n *yaml.Node, what string) (items []*yaml.Node) {
	if f.is(n, yaml.SequenceNode, what, "a list", "write [a, b], or a line for each item that begins with '- '") {
		for _, item := range n.Content {
			items = append(items, f.follow(item))
		}
	}
	return items
}

// text returns a value as it is written, so that 1e-3, 007 and true reach a command unchanged.
func (f *file) text(n *yaml.Node, what string) string {
	if f.is(n, yaml.ScalarNode, what, "text", "put it in quotes"); strings.Contains(n.Value, "\x00") {
		f.fail(n, "remove it", "%s has a zero byte", what)
	}
	return n.Value
}

// amount returns a number that is not negative.
func (f *file) amount(n *yaml.Node, what string, absent float64) float64 {
	const fix = "write it in digits"
	if !f.is(n, yaml.ScalarNode, what, "a number", fix) {
		return absent
	}
	number, err := strconv.ParseFloat(n.Value, 64)
	switch {
	case err != nil:
		f.fail(n, fix, "%s must be a number, not %q", what, n.Value)
	case !(number >= 0 && number <= math.MaxInt32):
		f.fail(n, "correct it, or leave it out", "%s cannot be %s", what, n.Value)
	default:
		return number
	}
	return absent
}

// integer returns a whole number of at least least, which is also the default.
func (f *file) integer(n *yaml.Node, what string, least int) int {
	number := f.amount(n, what, float64(least))
	if number != math.Trunc(number) || int(number) < least {
		f.fail(n, "correct it, or leave it out", "%s must be a whole number of at least %d, not %q", what, least, n.Value)
	}
	return int(number)
}

func (f *file) duration(n *yaml.Node, what string) time.Duration {
	const fix = "give a number with a unit, such as 45s, 30m or 2h"
	if !f.is(n, yaml.ScalarNode, what, "a duration", fix) {
		return 0
	}
	d, err := time.ParseDuration(n.Value)
	if err != nil || d < 0 {
		f.fail(n, fix, "%s must be a duration, not %q", what, n.Value)
	}
	return d
}
