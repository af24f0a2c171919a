package lengths

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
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

// A selection is the columns that are read from one file.
type selection struct {
	terms []term
	group string // "" without groups
}

// A term is a column that adds to each row's length.
type term struct {
	name string
	mask string // the column that would mask it, which the file need not have
}

// selectColumns picks from a file's columns the ones that the options ask for.
func selectColumns(columns []string, opts Options) (selection, error) {
	var sel selection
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
		t := term{name: name, mask: maskName(name)}
		if len(matches(columns, t.mask)) > 0 {
			if t.mask, err = findColumn(columns, t.mask); err != nil {
				return sel, err
			}
		}
		sel.terms = append(sel.terms, t)
	}
	var err error
	if opts.GroupColumn != "" {
		sel.group, err = findColumn(columns, opts.GroupColumn)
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
		return "", hint.With(fmt.Errorf("no column %q among %s", name, listed(columns)), "name one of those")
	case 1:
		return found[0], nil
	}
	return "", errTwice(name)
}

func errTwice(column string) error {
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
		if isTokens(c) {
			parts = append(parts, c)
		}
	}
	if len(parts) > 1 {
		return "", hint.With(fmt.Errorf("the tokens are in several columns: %s", listed(parts)),
			"choose one with --column, or add up what a row costs, as in --column %s", strings.Join(parts, "+"))
	}
	return "", hint.With(fmt.Errorf("no column of token ids or lengths among %s", listed(columns)), "%s", fixTokenize)
}

// isTokens reports whether a column's name promises a list of tokens.
func isTokens(column string) bool {
	name := canonical(column)
	return strings.Contains(name, "input_ids") || strings.HasSuffix(name, "token_ids") ||
		slices.Contains([]string{"ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids"}, name)
}

// maskName follows the tokenizers' convention: chosen_attention_mask masks chosen_input_ids.
// Labels and other lists are as padded as the tokens, and share their mask.
func maskName(column string) string {
	const mask = "attention_mask"
	name := canonical(column)
	if before, after, ok := strings.Cut(name, "input_ids"); ok {
		return before + mask + after
	}
	if name == "labels" || name == mask || slices.Contains(tokenNames, name) {
		return mask
	}
	return strings.TrimSuffix(name, "_ids") + "_" + mask
}

// accepts checks a list or a number against what the term's name promises. Counting the
// items of {"lengths": [5, 9]}, or taking a token for a length, would be silently wrong.
func (t term) accepts(c content) error {
	if c == aList && slices.Contains(lengthNames, canonical(t.name)) || c == aNumber && isTokens(t.name) {
		return holds(t.name, c)
	}
	return nil
}

// A tally counts the items of one list.
type tally struct {
	items int
	zeros int // items that are 0, false or null
}

// masked returns how many of a row's tokens its mask keeps.
func (t term) masked(tokens int, mask tally) (int, error) {
	if mask.items != tokens {
		return 0, hint.With(fmt.Errorf("%q has %d items but %q has %d", t.name, tokens, t.mask, mask.items),
			"change the mask whenever the tokens change, or remove its column")
	}
	return mask.items - mask.zeros, nil
}

// notMask reports that a term's mask is not a list of flags.
func (t term) notMask(c content) error {
	return hint.With(fmt.Errorf("%s holds %s, not a list of ones and zeros", subject(t.mask), c),
		"store one flag for each token, or remove the column")
}

// listed joins names for a message.
func listed(names []string) string {
	const most = 12
	if len(names) == 0 {
		return "none"
	}
	quoted := make([]string, min(len(names), most))
	for i := range quoted {
		quoted[i] = excerpt([]byte(names[i]))
	}
	if len(names) > most {
		quoted = append(quoted, fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(quoted, ", ")
}

// bare checks that the options ask nothing of a file whose rows have no columns.
func (opts Options) bare() error {
	if name := cmp.Or(opts.GroupColumn, opts.Column); name != "" {
		return errNoColumns(name)
	}
	return nil
}
