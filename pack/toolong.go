package pack

import (
	"fmt"
	"strings"
)

// A TooLongError reports samples, or groups, that exceed a limit on their own.
type TooLongError struct {
	Row    int    // the first such sample, or the first row of the first such group
	Tokens int64  // its length
	Count  int    // how many there are
	Option string // the limit that the first one exceeds: --max-tokens or --max-length

	noun, reason string
}

func (e *TooLongError) Error() string {
	return fmt.Sprintf("row %d: %s", e.Row, e.Reason())
}

// Reason is the message without the row, for callers that know a better name for the place.
func (e *TooLongError) Reason() string {
	if e.Count > 1 {
		return fmt.Sprintf("%s (the first of %d such %ss)", e.reason, e.Count, e.noun)
	}
	return e.reason
}

func (o *Options) sampleTooLong(row int, length int32) *TooLongError {
	e := &TooLongError{Row: row, Tokens: int64(length), Option: o.limitName(), noun: "sample"}
	e.reason = fmt.Sprintf("a sample of %d tokens exceeds %s", length, o.describe(e.Option))
	return e
}

func (o *Options) groupTooLong(row int, s shape, longest int32) *TooLongError {
	e := &TooLongError{Row: row, Tokens: s.length, Option: "--max-tokens", noun: "group"}
	group := fmt.Sprintf("of %d tokens", s.length)
	if o.MaxLength > 0 && int(longest) > o.MaxLength {
		e.Option, group = "--max-length", fmt.Sprintf("with a sample of %d tokens", longest)
	} else if o.Layout == LayoutPadded && s.samples > 1 {
		group = fmt.Sprintf("of %d samples padded to %d tokens each", s.samples, longest)
	}
	e.reason = fmt.Sprintf("a group %s exceeds %s", group, o.describe(e.Option))
	return e
}

// limitName names the option that sets [Options.Limit].
func (o *Options) limitName() string {
	if o.Limit() == o.MaxLength {
		return "--max-length"
	}
	return "--max-tokens"
}

func (o *Options) describe(limitName string) string {
	switch {
	case limitName == "--max-length":
		return fmt.Sprint("--max-length ", o.MaxLength)
	case o.Align > 1:
		return fmt.Sprintf("the budget of %d when aligned to %d", o.MaxTokens, o.Align)
	}
	return fmt.Sprint("the budget of ", o.MaxTokens)
}

// limitsFor says which limits must rise, and how far, to allow a sample of this length and an
// item of so many tokens.
func (o *Options) limitsFor(length int, tokens int64) string {
	var limits []string
	if o.MaxLength > 0 && length > o.MaxLength {
		limits = append(limits, fmt.Sprint("--max-length to ", length))
	}
	if tokens > int64(o.MaxTokens) {
		limits = append(limits, fmt.Sprint("--max-tokens to ", tokens))
	}
	return strings.Join(limits, " and ")
}
