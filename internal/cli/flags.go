package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/internal/hint"
)

// hyphenate lets a flag be spelled as the Python argument is: --max_tokens.
func hyphenate(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
}

// explainFlagError rewords the flag parser's errors where they would leave a user guessing.
func explainFlagError(cmd *cobra.Command, err error) error {
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		switch flag := invalid.GetFlag(); {
		case strings.Contains(flag.Value.Type(), "int") && errors.Is(err, strconv.ErrSyntax):
			return fmt.Errorf("--%s must be a whole number in digits, not %q", flag.Name, invalid.GetValue())
		case flag.Value.Type() == "duration":
			return fmt.Errorf("--%s must be a duration such as 45s, 30m or 2h, not %q", flag.Name, invalid.GetValue())
		}
	}
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && unknown.GetSpecifiedShortnames() == "" {
		var near []string
		name := string(hyphenate(nil, unknown.GetSpecifiedName()))
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if strings.Contains(flag.Name, name) || strings.Contains(name, flag.Name) {
				near = append(near, "--"+flag.Name)
			}
		})
		if near != nil {
			return hint.With(err, "did you mean %s?", strings.Join(near, " or "))
		}
	}
	return err
}
