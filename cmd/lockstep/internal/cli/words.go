package cli

import (
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/internal/hint"
)

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

var otherwiseNamed = map[hint.Option]string{"MinNodes": "the MIN of --nnodes MIN:MAX", "ID": "--rdzv-id"}

// asFlag words a term for the command line. A flag has the name of its field, with hyphens.
func asFlag(term hint.Term) string {
	switch t := term.(type) {
	case hint.Option:
		if flag, ok := otherwiseNamed[t]; ok {
			return flag
		}
		return "--" + strings.ToLower(wordStart.ReplaceAllString(string(t), "$1-$2"))
	case hint.Choice:
		return asFlag(t.Option) + " " + hint.Either(t.Values)
	}
	return term.String()
}

// say prints a message on standard error, where no name in it can forge a line. All errors,
// hints and warnings go through here.
func say(cmd *cobra.Command, kind string, text hint.Text) {
	cmd.PrintErrln(kind+":", text.Word(asFlag))
}

func warn(cmd *cobra.Command, format string, args ...any) {
	say(cmd, "warning", hint.Textf(format, args...))
}

// tell prints news on standard error.
func tell(cmd *cobra.Command, format string, args ...any) {
	cmd.PrintErrln(hint.Textf(format, args...).Word(asFlag))
}
