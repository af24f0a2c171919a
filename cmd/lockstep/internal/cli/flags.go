package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/internal/hint"
)

// hyphenate lets a flag be spelled as the Python argument is: --max_tokens.
func hyphenate(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
}

// A timeLimit is a duration that can also be written as Slurm's [DAYS-]HOURS:MINUTES:SECONDS.
type timeLimit time.Duration

var slurmTime = regexp.MustCompile(`^(?:(\d{1,4})-)?(\d+):(\d\d):(\d\d)$`)

func (t *timeLimit) Type() string   { return "duration" }
func (t *timeLimit) String() string { return strings.TrimPrefix(time.Duration(*t).String(), "0s") }

func (t *timeLimit) Set(text string) error {
	if parts := slurmTime.FindStringSubmatch(text); parts != nil {
		days, _ := strconv.Atoi(parts[1]) // 0 if there are none
		text = fmt.Sprintf("%dh%sh%sm%ss", 24*days, parts[2], parts[3], parts[4])
	}
	limit, err := time.ParseDuration(text)
	*t = timeLimit(limit)
	return err
}

// explainArgs has a command show its usage when it gets too few or too many arguments.
func explainArgs(cmd *cobra.Command) {
	if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			err := check(cmd, args)
			if err != nil && (strings.Contains(err.Error(), "arg(s)") || strings.HasPrefix(err.Error(), "unknown command")) {
				return fmt.Errorf("wrong number of arguments for: lockstep %s", cmd.Use)
			}
			return err
		}
	}
}

// explainFlagError rewords the flag parser's errors where they would leave a user guessing.
func explainFlagError(cmd *cobra.Command, err error) error {
	if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		switch flag := invalid.GetFlag(); {
		case flag.Value.Type() == "stringToInt64":
			return fmt.Errorf("--%s must be names with whole numbers, as in token=6,square=1, not %q", flag.Name, invalid.GetValue())
		case strings.Contains(flag.Value.Type(), "int") && errors.Is(err, strconv.ErrSyntax):
			return fmt.Errorf("--%s must be a whole number in digits, not %q", flag.Name, invalid.GetValue())
		case flag.Value.Type() == "duration":
			return fmt.Errorf("--%s must be a duration such as 50us, 45s or 2h, not %q", flag.Name, invalid.GetValue())
		}
	}
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && unknown.GetSpecifiedShortnames() == "" {
		var near []string
		name := string(hyphenate(nil, unknown.GetSpecifiedName()))
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if !flag.Hidden && (strings.Contains(flag.Name, name) || strings.Contains(name, flag.Name)) {
				near = append(near, "--"+flag.Name)
			}
		})
		if near != nil {
			return hint.With(err, "did you mean %s?", strings.Join(near, " or "))
		}
	}
	return err
}

// unreadable words a failure to find or read an input as the planners' readers do.
func unreadable(err error, fix string) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return hint.With(fmt.Errorf("%s: %w", e.Path, e.Err), "%s", fix)
	}
	return err
}
