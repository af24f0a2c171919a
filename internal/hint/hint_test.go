package hint

import (
	"errors"
	"fmt"
	"io"
	"testing"
)

func bracketed(term Term) string { return "<" + term.String() + ">" }

func TestTermsSurviveWrapping(t *testing.T) {
	inner := Errorf("%s: %d%% is over {MaxTokens}: %w", Row(3), 12, io.EOF)
	fixed := With(inner, "choose {TooLong=drop|split}")
	err := errors.Join(errors.New("MaxTokens is a file"), fmt.Errorf("data: %w (twice)", fixed))

	for _, c := range []struct{ got, want string }{
		{err.Error(), "MaxTokens is a file\ndata: row 3: 12% is over MaxTokens: EOF (twice)"},
		{Message(err).String(), err.Error()},
		{Message(err).Word(bracketed), "MaxTokens is a file<\n>data: <row 3>: 12% is over <MaxTokens>: EOF (twice)"},
		{Fix(err).Word(bracketed), `choose <TooLong "drop" or "split">`},
		{Fix(With(io.EOF, "first %s", Fix(err))).Word(bracketed), `first choose <TooLong "drop" or "split">`},
		{Textf("%s%.3q", Place("a:1"), "{Ranks}").Word(bracketed), `<a:1: >"{Ra"`},
		{Of(io.EOF), ""},
		{Textf("%s%s%s", "a\nb", Break, Lines("c\nd")).Word(Term.String), "a\\nb\nc\nd"},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Error("the cause is lost")
	}
}
