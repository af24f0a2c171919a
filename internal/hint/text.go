package hint

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/plain"
)

// A Text is a message made of strings and terms.
type Text []any

// A Term is a part of a message that is worded differently for each kind of caller. Its String
// method has the words for a Go program.
type Term interface {
	fmt.Stringer
	isTerm()
}

// An Option is the name of a field of some package's options, such as "MaxTokens".
type Option string

// A Choice is an option with one of some values, as in "--too-long drop or split".
type Choice struct {
	Option Option
	Values []string
}

// A Row is the number of a sample, which the caller may know a better name for.
type Row int

// A Place is a file's name, perhaps with a line and column, that begins a message. It ends in a
// colon and a space, and is left out for a caller that gave no file.
type Place string

// Break begins a new line. A newline in a string comes from someone's data, and is shown escaped.
var Break Term = lineBreak{}

type lineBreak struct{}

func (lineBreak) isTerm()        {}
func (lineBreak) String() string { return "\n" }

// Lines returns a text of several lines, all of which are meant.
func Lines(lines string) (text Text) {
	for line := range strings.SplitSeq(lines, "\n") {
		text = append(text, Break, line)
	}
	return text[1:]
}

func (Option) isTerm() {}
func (Choice) isTerm() {}
func (Row) isTerm()    {}
func (Place) isTerm()  {}

func (p Place) String() string  { return plain.Line(string(p)) + ": " }
func (o Option) String() string { return string(o) }
func (r Row) String() string    { return fmt.Sprintf("row %d", int(r)) }

func (c Choice) String() string {
	quoted := make([]string, len(c.Values))
	for i, value := range c.Values {
		quoted[i] = strconv.Quote(value)
	}
	return fmt.Sprintf("%s %s", c.Option, Either(quoted))
}

// Either lists alternatives, as in "a, b or c".
func Either(values []string) string {
	if len(values) < 2 {
		return strings.Join(values, "")
	}
	return strings.Join(values[:len(values)-1], ", ") + " or " + values[len(values)-1]
}

var verbOrOption = regexp.MustCompile(`%[^a-zA-Z%]*[a-zA-Z%]|\{([A-Z]\w*)(?:=([\w|]+))?\}`)

// Textf is [fmt.Sprintf] for a text. In the format, {MaxTokens} is an [Option] and
// {TooLong=drop|split} a [Choice]. Terms among the arguments are kept, also within texts and
// errors. Arguments are taken in order, so a verb cannot have an index.
func Textf(format string, args ...any) Text {
	var text Text
	for {
		at := verbOrOption.FindStringSubmatchIndex(format)
		if at == nil {
			return append(text, format)
		}
		text = append(text, format[:at[0]])
		switch found := format[at[0]:at[1]]; {
		case at[4] >= 0:
			text = append(text, Choice{Option(format[at[2]:at[3]]), strings.Split(format[at[4]:at[5]], "|")})
		case at[2] >= 0:
			text = append(text, Option(format[at[2]:at[3]]))
		case found == "%%":
			text = append(text, "%")
		default:
			text, args = append(text, partsOf(found, args[0])...), args[1:]
		}
		format = format[at[1]:]
	}
}

func partsOf(verb string, arg any) Text {
	switch arg := arg.(type) {
	case Term:
		return Text{arg}
	case Text:
		return arg
	case error:
		return Message(arg)
	}
	return Text{fmt.Sprintf(verb, arg)}
}

// Word returns the text for a terminal, with each term as the function words it.
func (t Text) Word(word func(Term) string) string {
	var b strings.Builder
	for _, part := range t {
		if term, ok := part.(Term); ok {
			b.WriteString(word(term))
		} else {
			b.WriteString(plain.Line(fmt.Sprint(part)))
		}
	}
	return b.String()
}

func (t Text) String() string {
	var b strings.Builder
	for _, part := range t {
		fmt.Fprint(&b, part)
	}
	return b.String()
}
