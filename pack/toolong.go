package pack

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
)

// The two limits on a sample.
const maxTokens, maxLength hint.Option = "MaxTokens", "MaxLength"

// KeptLengths says what [Options.TooLong] makes of each row, without planning. It returns the
// row's length, or the length of its first piece if it is truncated or split, or 0 if it is
// dropped. With [TooLongRefuse] it fails as [NewPlan] would.
func KeptLengths(lengths []int32, opts Options) ([]int32, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	if err := opts.validateCommon(lengths); err != nil {
		return nil, err
	}
	opts, err := opts.withDefaults().withinGroups(lengths)
	if err != nil {
		return nil, err
	}
	items, err := countItems(lengths, &opts, 0)
	if err != nil {
		return nil, err
	}
	kept, limit := make([]int32, len(lengths)), int32(opts.Limit())
	for row, length := range lengths {
		if length <= limit || opts.TooLong != TooLongDrop {
			kept[row] = min(length, limit)
		}
	}
	for _, row := range items.droppedRows {
		kept[row] = 0
	}
	return kept, nil
}

// A TooLongError reports samples, or groups, that exceed a limit on their own.
type TooLongError struct {
	Row    int    // the first such sample, or the first row of the first such group
	Tokens int64  // its length
	Count  int    // how many there are
	Option string // the limit that the first one exceeds: MaxTokens or MaxLength
	Limit  int    // the most tokens that Option allows
	Group  bool   // whether the first one is a group whose samples exceed the budget together

	noun   string
	reason hint.Text
}

func (e *TooLongError) Error() string { return e.Text().String() }

// Text is the message, for Lockstep's command to word.
func (e *TooLongError) Text() hint.Text {
	if e.Count > 1 {
		return hint.Textf("%s: %s (the first of %d such %ss)", hint.Row(e.Row), e.reason, e.Count, e.noun)
	}
	return hint.Textf("%s: %s", hint.Row(e.Row), e.reason)
}

func (o *Options) sampleTooLong(row int, length int32) *TooLongError {
	reason := hint.Textf("a sample of %d tokens exceeds %s", length, o.describe(o.limitName()))
	return &TooLongError{Row: row, Tokens: int64(length), Option: string(o.limitName()), Limit: o.Limit(), noun: "sample", reason: reason}
}

func (o *Options) groupTooLong(row int, s shape, longest int32) *TooLongError {
	if o.DivideGroups { // and so it is a single row
		return o.sampleTooLong(row, longest)
	}
	limit, group := maxTokens, fmt.Sprintf("of %d tokens", s.length)
	switch {
	case o.MaxLength > 0 && int(longest) > o.MaxLength:
		limit, group = maxLength, fmt.Sprintf("with a sample of %d tokens", longest)
	case o.Layout == LayoutPadded && s.samples > 1:
		group = fmt.Sprintf("of %d samples padded to %d tokens each", s.samples, longest)
	case o.Shared != nil:
		group = fmt.Sprintf("of %d distinct tokens", s.length)
	}
	reason := hint.Textf("a group %s exceeds %s", group, o.describe(limit))
	long := &TooLongError{Row: row, Tokens: s.length, Option: string(limit), Limit: o.MaxLength, noun: "group", reason: reason}
	if limit == maxTokens {
		long.Limit, long.Group = o.capacity(), true
	}
	return long
}

// limitName names the option that sets [Options.Limit].
func (o *Options) limitName() hint.Option {
	if o.Limit() == o.MaxLength {
		return maxLength
	}
	return maxTokens
}

func (o *Options) describe(limit hint.Option) hint.Text {
	switch {
	case limit == maxLength:
		return hint.Textf("{MaxLength} %d", o.MaxLength)
	case o.capacity() > o.MaxTokens:
		return hint.Textf("the budget of %d on each of %d ranks", o.MaxTokens, o.Ranks)
	case o.Align > 1:
		return hint.Textf("the budget of %d when aligned to %d", o.MaxTokens, o.Align)
	}
	return hint.Textf("the budget of %d", o.MaxTokens)
}

// limitsFor says which limits must rise, and how far, to allow a sample of this length and an
// item of so many tokens.
func (o *Options) limitsFor(length int, tokens int64) hint.Text {
	if o.ContextParallel {
		tokens = ints.CeilDiv(tokens, int64(o.Ranks))
	}
	switch {
	case o.MaxLength == 0 || length <= o.MaxLength:
		return hint.Textf("{MaxTokens} to %d", tokens)
	case tokens <= int64(o.MaxTokens):
		return hint.Textf("{MaxLength} to %d", length)
	}
	return hint.Textf("{MaxLength} to %d and {MaxTokens} to %d", length, tokens)
}
