package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// checkScripts finds out now, and not after a wait for nodes, that the ranks would miss a script.
func checkScripts(job launch.Job, engine cluster.Engine, fromFile bool) error {
	shipper, ships := engine.(cluster.Shipper)
	var shipped []string
	if ships {
		var err error
		if shipped, err = shipper.Files(); err != nil {
			return err
		}
	}
	for _, role := range job.Roles {
		script := role.Command[0]
		if script == "python" && len(role.Command) > 1 && !strings.HasPrefix(role.Command[1], "-") {
			script = role.Command[1]
		} else if !strings.Contains(script, "/") {
			continue // the node's PATH will tell
		}
		switch _, err := os.Stat(script); {
		case filepath.IsAbs(script): // perhaps only the nodes have it
		case err != nil && fromFile:
			return hint.With(fmt.Errorf("there is no script %s for role %s", script, role.Name), "a job file's paths start from the working directory, and not from the file's own")
		case err != nil && strings.HasPrefix(script, "python"):
			return hint.With(fmt.Errorf("there is no script %s", script), "leave out that word, as with torchrun; PYTHON_EXEC chooses the Python")
		case err != nil:
			return hint.With(fmt.Errorf("there is no script %s", script), "give its path from the working directory, -m before a module, or --no-python before a program")
		case ships && !slices.Contains(shipped, filepath.Clean(script)):
			return hint.With(fmt.Errorf("%s would not reach the nodes", script), "they get the working directory less what .gitignore lists; run from a directory that holds it, and do not ignore it")
		}
	}
	return nil
}

// warnOfWaste warns of the ways in which a batch script commonly wastes its allocation.
func warnOfWaste(cmd *cobra.Command, job launch.Job, traits cluster.Traits) {
	if traits.Warning != "" {
		warn(cmd, "%s", traits.Warning)
	}
	if job.Nodes == 1 && traits.HeldNodes > 1 && !cmd.Flags().Changed("nnodes") {
		warn(cmd, "using 1 of the allocation's %d nodes; choose how many with --nnodes", traits.HeldNodes)
	}
}
