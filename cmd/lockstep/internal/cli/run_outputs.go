package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/planfile"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// runOutputs are the files that say how a job went. A detached driver is sent them.
type runOutputs struct{ Summary, Report, Subject string }

func (o *runOutputs) register(flags *pflag.FlagSet) {
	flags.StringVar(&o.Summary, "summary", "", "write the culprit and each rank's waiting to this JSON `file`")
	flags.StringVar(&o.Report, "report", "", "picture the waiting in this self-contained HTML `file`")
}

// validate also saves the script that follows a flag whose value was left out.
func (o *runOutputs) validate(detached bool) error {
	for _, output := range []struct{ flag, path, ending string }{{"summary", o.Summary, ".json"}, {"report", o.Report, ".html"}} {
		switch info, err := os.Stat(output.path); {
		case output.path == "":
		case !strings.EqualFold(filepath.Ext(output.path), output.ending):
			return fmt.Errorf("--%s must name a file that ends in %s, not %q", output.flag, output.ending, output.path)
		case detached && !filepath.IsAbs(output.path):
			return hint.With(errors.New("a detached job writes its files on the cluster's head"), "give --%s an absolute path there", output.flag)
		case !detached && (err == nil && !info.Mode().IsRegular() || unix.Access(filepath.Dir(output.path), unix.W_OK) != nil):
			return hint.With(fmt.Errorf("%s cannot be written", output.path), "give --%s a path in a directory that exists and is writable", output.flag)
		}
	}
	return nil
}

// save takes a nil summary for a job whose ranks never ran, so that no older file seems to be its.
func (o *runOutputs) save(summary *launch.Summary, failure error) error {
	summary = cmp.Or(summary, &launch.Summary{Ranks: []launch.RankSummary{}})
	page := report.RunPage(summary, failure)
	page.Subject = o.Subject
	figures := struct {
		Failed bool `json:"failed"`
		*launch.Summary
	}{failure != nil, summary}
	return errors.Join(
		saveOutput("summary", o.Summary, func(w io.Writer) error { return report.JSON(w, figures) }),
		saveOutput("report", o.Report, page.Write))
}

// saveOutput writes the file of a flag whole or not at all, if it was asked for.
func saveOutput(flag, path string, write func(io.Writer) error) error {
	if path == "" {
		return nil
	}
	err := planfile.Save(path, write, func() error { return nil })
	if err == nil {
		return nil
	}
	for errors.Unwrap(err) != nil { // Save's own words are about a plan and -o
		err = errors.Unwrap(err)
	}
	return hint.With(fmt.Errorf("%s: cannot write the %s: %w", path, flag, err),
		"give --%s a path in a directory that exists, is writable and has space", flag)
}
