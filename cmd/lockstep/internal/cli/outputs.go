package cli

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/internal/hint"
)

// outputFlags say where a planner's result goes.
type outputFlags struct {
	plan, report string
	json         bool
}

// A result is a plan that is not yet checked, in each of the forms that it can be given in.
type result struct {
	subject  string // what was planned
	check    func() error
	encode   func(io.Writer) error
	picture  func() (page.Page, error)
	summary  report.Summary
	figures  any // the summary for --json
	warnings []string
}

func (f *outputFlags) register(cmd *cobra.Command, encoding string) {
	flags := cmd.Flags()
	flags.StringVarP(&f.plan, "output", "o", "", "write the plan to this "+encoding+" `file`")
	flags.StringVar(&f.report, "report", "", "picture the plan in this self-contained HTML `file`")
	flags.BoolVar(&f.json, "json", false, "print the summary as JSON")
}

func (f *outputFlags) validate() error {
	switch extension := strings.ToLower(filepath.Ext(f.report)); {
	case f.plan == "-":
		return errors.New("the plan cannot go to standard output, which has the summary; give -o a file")
	case f.report == "":
		return nil
	// This also saves the data file that follows a --report whose name was left out.
	case extension != ".html" && extension != ".htm":
		return fmt.Errorf("--report must name a file that ends in .html, not %q", f.report)
	case resolve(f.report) == resolve(f.plan):
		return errors.New("-o and --report name the same file")
	}
	return nil
}

// resolve returns one spelling for all paths to a file, which need not exist.
func resolve(path string) string {
	path, _ = filepath.Abs(path)
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	if directory, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		return filepath.Join(directory, filepath.Base(path))
	}
	return path
}

// spare reports an output that would replace one of the inputs.
func (f *outputFlags) spare(inputs []string) error {
	if planfile.CheckPath(f.report, inputs) != nil {
		return hint.With(fmt.Errorf("%s: the report would replace an input, or something that is not a file", f.report),
			"give --report another name")
	}
	return planfile.CheckPath(f.plan, inputs)
}

// deliver checks a result, writes it to the files that were asked for, and prints its summary.
// The plan's file is replaced last, and only if all else went well.
func (f *outputFlags) deliver(cmd *cobra.Command, r result) error {
	approve := func() error {
		if err := r.check(); err != nil {
			return hint.With(err, "this is a bug in Lockstep; please report it with the input and the flags")
		}
		return f.saveReport(cmd.Name(), r)
	}
	var err error
	if f.plan == "" {
		err = approve()
	} else {
		err = planfile.Save(f.plan, r.encode, approve)
	}
	if err != nil {
		return err
	}
	return f.print(cmd, r)
}

// print prints a result's warnings and its summary.
func (f *outputFlags) print(cmd *cobra.Command, r result) error {
	for _, warning := range r.warnings {
		warn(cmd, "%s", warning)
	}
	if f.json {
		return report.JSON(cmd.OutOrStdout(), r.figures)
	}
	_, err := fmt.Fprint(cmd.OutOrStdout(), r.summary)
	return err
}

func (f *outputFlags) saveReport(command string, r result) error {
	if f.report == "" {
		return nil
	}
	p, err := r.picture()
	if err != nil {
		return err
	}
	p.Command, p.Subject, p.Facts, p.Warnings = command, r.subject, r.summary.Facts(), r.warnings
	return saveOutput("report", f.report, p.Write)
}
