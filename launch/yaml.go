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

// maxValues bounds the number of values that are read. With aliases, a small file can stand for billions.
const maxValues = 100_000

// A yamlReader reads typed values from YAML nodes, and keeps the first error. In its methods, a nil node
// stands for an absent key, and the argument "what" names the value in error messages.
type yamlReader struct {
	fileName   string
	valuesRead int
	err        error
}

// fail records an error at a node's line, unless there is an error already.
func (y *yamlReader) fail(at *yaml.Node, fix, format string, args ...any) {
	if y.err == nil {
		y.err = hint.With(fmt.Errorf("%s:%d: %s", y.fileName, at.Line, fmt.Sprintf(format, args...)), "%s", fix)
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
	isIndentedWithTab          = regexp.MustCompile(`^ *\t`).Match
	isIndentedWithNoBreakSpace = regexp.MustCompile(`^[ \t]*(?:-|[\w.-]+:)?\x{A0}`).Match
)

// checkEncoding finds mistakes that an editor does not show: text that is not UTF-8, and no-break spaces.
// The caller has already converted UTF-16.
func checkEncoding(name string, text []byte) error {
	return cmp.Or(
		errorAtFirstLine(name, text, func(line []byte) bool { return !utf8.Valid(line) }, "the text is not UTF-8", "save the file as UTF-8"),
		errorAtFirstLine(name, text, isIndentedWithNoBreakSpace, "the line has a no-break space, as text from a web page can", "type a plain space in its place"))
}

// errorAtFirstLine returns an error for the first line for which bad is true, or nil if there is none.
func errorAtFirstLine(name string, text []byte, bad func([]byte) bool, cause, fix string) error {
	if i := slices.IndexFunc(bytes.Split(text, []byte("\n")), bad); i >= 0 {
		return hint.With(fmt.Errorf("%s:%d: %s", name, i+1, cause), "%s", fix)
	}
	return nil
}

// resolveAlias returns the node that an alias stands for. It returns any other node unchanged.
func (y *yamlReader) resolveAlias(n *yaml.Node) *yaml.Node {
	if y.valuesRead++; y.valuesRead > maxValues {
		y.fail(n, "use fewer aliases", "the file has more than %d values", maxValues)
	}
	return cmp.Or(n.Alias, n)
}

// expect reports whether a node has a value of the given kind. If the node has a value of another kind,
// expect also records an error.
func (y *yamlReader) expect(n *yaml.Node, kind yaml.Kind, what, shape, fix string) bool {
	if n == nil || y.err != nil || n.ShortTag() == "!!null" {
		return false
	}
	if n.Kind != kind {
		y.fail(n, fix, "%s must be %s", what, shape)
	}
	return y.err == nil
}

// mapping returns a mapping's values by key, including the values of merged mappings. Each value gets the
// line number of its key, because that is the line which the reader of an error looks for.
func (y *yamlReader) mapping(n *yaml.Node, what string) map[string]*yaml.Node {
	if !y.expect(n, yaml.MappingNode, what, "keys with values", "write 'key: value' on each line, with a space after the colon and no dash") {
		return nil
	}
	var decoded map[string]yaml.Node
	if err := n.Decode(&decoded); err != nil {
		y.err = hint.With(syntaxError(y.fileName, err), "give each key once, as plain text")
		return nil
	}
	values := map[string]*yaml.Node{}
	for key, value := range decoded {
		values[key] = new(*y.resolveAlias(&value))
	}
	for pair := range slices.Chunk(n.Content, 2) {
		if value := values[pair[0].Value]; value != nil {
			value.Line, value.Column = pair[0].Line, pair[0].Column
		}
	}
	return values
}

// fields reads a mapping whose keys must be among the known ones. A key may have underscores in place of
// hyphens. Keys that begin with "x-" are ignored, so that they can hold anchors.
func (y *yamlReader) fields(n *yaml.Node, what string, known ...string) map[string]*yaml.Node {
	values, fields := y.mapping(n, what), map[string]*yaml.Node{}
	for _, key := range keysInFileOrder(values) {
		switch name := strings.ReplaceAll(key, "_", "-"); {
		case strings.HasPrefix(key, "x-"):
		case !slices.Contains(known, name):
			y.fail(values[key], suggestName(name, known), "%s has no key %q", what, key)
		case fields[name] != nil:
			y.fail(values[key], "give each key once", "%s has %s twice", what, name)
		default:
			fields[name] = values[key]
		}
	}
	return fields
}

// keysInFileOrder returns a mapping's keys in the order in which they appear in the file.
func keysInFileOrder(values map[string]*yaml.Node) []string {
	return slices.SortedFunc(maps.Keys(values), func(a, b string) int {
		return cmp.Or(values[a].Line-values[b].Line, values[a].Column-values[b].Column, strings.Compare(a, b))
	})
}

// suggestName returns the fix for an unknown name: the known name that it is a misspelling of, or else the
// list of all known names. A misspelling has one wrong letter, and one more for every five letters.
func suggestName(word string, known []string) string {
	const maxWordBytes = 100 // The time to compare grows with the length, and a longer word is no misspelling.
	distance := func(to string) int { return levenshtein.ComputeDistance(strings.ToLower(word), to) }
	if len(known) > 0 && len(word) < maxWordBytes {
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
		if distance(nearest) <= 1+len(nearest)/5 {
			return fmt.Sprintf("did you mean %s?", nearest)
		}
	}
	return "choose from " + strings.Join(known, ", ")
}

func (y *yamlReader) list(n *yaml.Node, what string) (items []*yaml.Node) {
	if y.expect(n, yaml.SequenceNode, what, "a list", "write [a, b], or a line for each item that begins with '- '") {
		for _, item := range n.Content {
			items = append(items, y.resolveAlias(item))
		}
	}
	return items
}

// text returns a value as it is written, so that 1e-3, 007 and true reach a command unchanged.
func (y *yamlReader) text(n *yaml.Node, what string) string {
	if y.expect(n, yaml.ScalarNode, what, "text", "put it in quotes"); strings.Contains(n.Value, "\x00") {
		y.fail(n, "remove it", "%s has a zero byte", what)
	}
	return n.Value
}

// amount returns a number that is not negative, or the default if the value is absent.
func (y *yamlReader) amount(n *yaml.Node, what string, byDefault float64) float64 {
	const fix = "write it in digits"
	if !y.expect(n, yaml.ScalarNode, what, "a number", fix) {
		return byDefault
	}
	number, err := strconv.ParseFloat(n.Value, 64)
	switch {
	case err != nil:
		y.fail(n, fix, "%s must be a number, not %q", what, n.Value)
	case !(number >= 0 && number <= math.MaxInt32):
		y.fail(n, "correct it, or leave it out", "%s cannot be %s", what, n.Value)
	default:
		return number
	}
	return byDefault
}

// integer returns a whole number that is not below the minimum. The minimum is also the default.
func (y *yamlReader) integer(n *yaml.Node, what string, minimum int) int {
	number := y.amount(n, what, float64(minimum))
	if number != math.Trunc(number) || int(number) < minimum {
		y.fail(n, "correct it, or leave it out", "%s must be a whole number of at least %d, not %q", what, minimum, n.Value)
	}
	return int(number)
}

func (y *yamlReader) duration(n *yaml.Node, what string) time.Duration {
	const fix = "give a number with a unit, such as 45s, 30m or 2h"
	if !y.expect(n, yaml.ScalarNode, what, "a duration", fix) {
		return 0
	}
	d, err := time.ParseDuration(n.Value)
	if err != nil || d < 0 {
		y.fail(n, fix, "%s must be a duration, not %q", what, n.Value)
	}
	return d
}
