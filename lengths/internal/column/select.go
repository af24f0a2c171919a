package column

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// The usual names of columns, best first. Tokens beat a stored length, which may be stale
// or count characters.
var (
	tokenNames  = []string{"input_ids", "token_ids", "input_tokens", "tokens", "ids"}
	lengthNames = []string{
		"length", "lengths", "len", "seq_len", "seq_length", "sequence_length", "input_length",
		"input_len", "num_tokens", "n_tokens", "token_count", "token_length",
	}
)

const attentionMask = "attention_mask"

// A Request says which columns to read.
type Request struct {
	Column, GroupColumn string // either may be empty
	Tokens              bool   // whether some rows' tokens and labels will be kept
}

// A Selection is the columns that are read from one file.
type Selection struct {
	Terms  []Term
	Group  string // "" without groups
	Packed bool   // rows are several samples each, as TRL packs them
	// Labels names the column of labels and then the loss masks, which the file need not have.
	// It is nil unless tokens are requested and one term could hold them.
	Labels []string
}

// A Term is a column that adds to each row's length.
type Term struct {
	Name string
	Mask string // the column that would mask it, which the file need not have
}

// Select picks from a file's columns the ones that the options ask for.
func Select(columns []string, opts Request) (Selection, error) {
	sel := Selection{Packed: opts.Column == "" && slices.Contains(columns, "seq_lengths")}
	wanted := []string{opts.Column}
	if opts.Column == "" {
		name, err := usualColumn(columns)
		if err != nil {
			return sel, err
		}
		wanted[0] = name
	} else if len(matches(columns, opts.Column)) == 0 {
		wanted = strings.Split(opts.Column, "+")
	}
	for _, want := range wanted {
		name, err := findColumn(columns, want)
		if err != nil {
			return sel, err
		}
		mask, err := optionalColumn(columns, maskName(name))
		if err != nil {
			return sel, err
		}
		sel.Terms = append(sel.Terms, Term{Name: name, Mask: mask})
	}
	var err error
	if opts.Tokens && len(sel.Terms) == 1 {
		sel.Labels, err = labelColumns(columns, sel.Terms[0])
	}
	if opts.GroupColumn != "" && err == nil {
		sel.Group, err = findColumn(columns, opts.GroupColumn)
	}
	return sel, err
}

// canonical spells "Input IDs" and "input-ids" as input_ids.
func canonical(name string) string {
	return strings.Map(func(r rune) rune {
		if r == ' ' || r == '-' || r == '\u00a0' {
			return '_'
		}
		return r
	}, strings.ToLower(strings.TrimSpace(name)))
}

// matches returns the columns with exactly the name, or else those with its spelling.
func matches(columns []string, name string) []string {
	var exact, loose []string
	for _, c := range columns {
		if c == name {
			exact = append(exact, c)
		} else if canonical(c) == canonical(name) {
			loose = append(loose, c)
		}
	}
	if exact != nil {
		return exact
	}
	return loose
}

func findColumn(columns []string, name string) (string, error) {
	switch found := matches(columns, name); len(found) {
	case 0:
		return "", hint.With(fmt.Errorf("no column %q among %s", name, fault.Listed(columns)), "name one of those")
	case 1:
		return found[0], nil
	}
	return "", ErrTwice(name)
}

// optionalColumn returns a column's name as the file spells it, or unchanged if the file lacks it.
func optionalColumn(columns []string, name string) (string, error) {
	if len(matches(columns, name)) == 0 {
		return name, nil
	}
	return findColumn(columns, name)
}

// ErrTwice refuses a name that two columns have.
func ErrTwice(column string) error {
	return hint.With(fmt.Errorf("column %q appears twice", column), "rename or remove one of them")
}

// usualColumn finds the column when none is named.
func usualColumn(columns []string) (string, error) {
	find := func(names []string) string {
		for _, name := range names {
			if len(matches(columns, name)) > 0 {
				return name
			}
		}
		return ""
	}
	if name := cmp.Or(find(tokenNames), find(lengthNames)); name != "" {
		return name, nil
	}
	var parts []string
	for _, c := range columns {
		if IsTokens(c) {
			parts = append(parts, c)
		}
	}
	if len(parts) > 1 {
		return "", hint.With(fmt.Errorf("the tokens are in several columns: %s", fault.Listed(parts)),
			"choose one with {Column}, or add up what a row costs, as in {Column} %s; name a prompt once for each side that repeats it", strings.Join(parts, "+"))
	}
	return "", hint.With(fmt.Errorf("no column of token ids or lengths among %s", fault.Listed(columns)), fixTokenize)
}

// IsTokens reports whether a column's name promises a list of tokens.
func IsTokens(column string) bool {
	name := canonical(column)
	return strings.Contains(name, "input_ids") || strings.HasSuffix(name, "token_ids") ||
		slices.Contains([]string{"ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids"}, name)
}

// maskName follows the tokenizers' convention: chosen_attention_mask masks chosen_input_ids.
// Labels and other lists are as padded as the tokens, and share their mask.
func maskName(column string) string {
	name := canonical(column)
	if before, after, ok := strings.Cut(name, "input_ids"); ok {
		return before + attentionMask + after
	}
	if name == "labels" || name == attentionMask || slices.Contains(tokenNames, name) {
		return attentionMask
	}
	return strings.TrimSuffix(name, "_ids") + "_" + attentionMask
}

// Accepts checks a list or a number against what the term's name promises. Counting the
// items of {"lengths": [5, 9]}, or taking a token for a length, would be silently wrong.
func (t Term) Accepts(c Content) error {
	if c == List && slices.Contains(lengthNames, canonical(t.Name)) || c == Number && IsTokens(t.Name) {
		return Holds(t.Name, c)
	}
	return nil
}

// A Tally counts the items of one list.
type Tally struct {
	Items int
	Zeros int // items that are 0, false or null
}

// Masked returns how many of a row's tokens its mask keeps.
func (t Term) Masked(tokens int, mask Tally) (int, error) {
	if mask.Items != tokens {
		return 0, hint.With(fmt.Errorf("%q has %d items but %q has %d", t.Name, tokens, t.Mask, mask.Items),
			"change the mask whenever the tokens change, or remove its column")
	}
	return mask.Items - mask.Zeros, nil
}

// NotMask reports that a term's mask is not a list of flags.
func (t Term) NotMask(c Content) error {
	return hint.With(fmt.Errorf("%s holds %s, not a list of ones and zeros", Subject(t.Mask), c),
		"store one flag for each token, or remove the column")
}

// BareTokens is the selection for rows that are each a list of tokens, with no column names.
func (opts Request) BareTokens() Selection {
	sel := Selection{Terms: []Term{{Mask: attentionMask}}}
	if opts.Tokens {
		sel.Labels = labelNames
	}
	return sel
}

// Bare checks that the options ask nothing of a file whose rows have no columns.
func (opts Request) Bare() error {
	if name := cmp.Or(opts.GroupColumn, opts.Column); name != "" {
		return errNoColumns(name)
	}
	return nil
}
