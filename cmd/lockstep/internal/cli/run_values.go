package cli

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// A decimal is an int as Python reads one. pflag's takes 010 for 8.
type decimal int

func (d *decimal) Type() string   { return "int" }
func (d *decimal) String() string { return strconv.Itoa(int(*d)) }

func (d *decimal) Set(text string) error {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	*d = decimal(n)
	return err
}

// A rankList may be empty, and is then all ranks.
type rankList []int

func (l *rankList) Type() string   { return "ranks" }
func (l *rankList) String() string { return "" }

func (l *rankList) Set(text string) error {
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }) {
		rank, err := strconv.Atoi(part)
		if err != nil {
			return errors.New("give numbers with commas between")
		}
		*l = append(*l, rank)
	}
	return nil
}

// abbreviate lets the start of one of torchrun's flags stand for it, as Python's argparse does.
func abbreviate(flags *pflag.FlagSet, name string) pflag.NormalizedName {
	name = string(hyphenate(flags, name))
	names := slices.Concat(honoured, needless)
	for _, flag := range refused {
		names = append(names, flag.name)
	}
	if names = slices.DeleteFunc(names, func(full string) bool { return !strings.HasPrefix(full, name) }); len(names) == 1 {
		name = names[0]
	}
	return pflag.NormalizedName(name)
}
