package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/report"
	"github.com/lockstep/lockstep/internal/hint"
)

func cpCommand() *cobra.Command {
	var nodes nodeFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "cp [flags] SRC [DST]",
		Short: "Copy a file or directory to every node",
		Long: `Copy a file or directory to every node. The nodes pass the data on to each other, so this machine
sends it about once. Each file is checksummed and appears whole or not at all. Files that are
there already are skipped, and files that SRC lacks are left.

DST names the copy itself, and defaults to the absolute path of SRC. End it with a slash to
copy into that directory.`,
		Example: `  lockstep cp --engine ray data/train.parquet
  lockstep cp --engine slurm checkpoints/step-9000 /scratch/model`,
		Args: checkCopyArgs,
		RunE: work(func(cmd *cobra.Command, args []string) error {
			c := cluster.Copy{Src: args[0]}
			if len(args) == 2 {
				c.Dst = args[1]
			}
			if _, err := os.Stat(c.Src); err != nil { // before any wait for nodes
				return unreadable(err, "check the path and its permissions; SRC is on this machine")
			}
			return nodes.onNodes(cmd, func(ctx context.Context, job *cluster.Job) error {
				bar, start := newLateBar(cmd.ErrOrStderr()), time.Now()
				c.Progress = bar.show
				copied, err := job.Copy(ctx, c)
				bar.erase()
				if copied == nil {
					return err
				}
				return errors.Join(printCopy(cmd.OutOrStdout(), copied, time.Since(start), asJSON), countFailures(err, len(copied.Nodes)))
			})
		}),
	}
	nodes.register(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the summary as JSON")
	return cmd
}

// remotePath matches scp's HOST:PATH.
var remotePath = regexp.MustCompile(`^[\w.@-]+:(/|~|$)`)

func checkCopyArgs(_ *cobra.Command, args []string) error {
	switch {
	case len(args) < 1 || len(args) > 2:
		return errors.New("give one SRC, which may be a directory, and at most one DST")
	case slices.ContainsFunc(args, remotePath.MatchString):
		return hint.With(errors.New("a path cannot name a node"),
			"SRC is on this machine, and --nodes chooses where DST is; start a path that has a colon with ./")
	}
	return nil
}

func printCopy(w io.Writer, copied *cluster.CopyReport, took time.Duration, asJSON bool) error {
	if !asJSON {
		_, err := fmt.Fprint(w, report.Copy(copied, took))
		return err
	}
	failures := map[string]string{}
	for _, n := range copied.Nodes {
		if n.Err != nil {
			failures[n.Node] = n.Err.Error()
		}
	}
	return report.JSON(w, struct {
		*cluster.CopyReport
		Failures map[string]string `json:"failures"`
		Seconds  float64           `json:"seconds"`
	}{copied, failures, took.Seconds()})
}
