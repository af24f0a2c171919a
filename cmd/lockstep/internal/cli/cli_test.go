package cli_test

import (
	"errors"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cmd/lockstep/internal/cli"
)

func TestMain(m *testing.M) {
	cluster.Init() // for the nodes, to which this program is shipped under any name
	testscript.Main(m, map[string]func(){"lockstep": func() { os.Exit(cli.Main()) }})
}

// TestScripts runs each script in testdata against the real command line.
func TestScripts(t *testing.T) { runScripts(t, "testdata") }

// TestClusterScripts runs those in testdata/cluster, if this is a node of the testbed.
func TestClusterScripts(t *testing.T) {
	if os.Getenv("LOCKSTEP_TESTBED") == "" {
		t.Skip("needs a test cluster; see make test-cluster")
	}
	env := []string{"ENGINE=slurm"}
	if os.Getenv("RAY_ADDRESS") != "" {
		env = []string{"ENGINE=ray"}
	}
	for _, pair := range os.Environ() {
		if prefix, _, _ := strings.Cut(pair, "_"); prefix == "RAY" || prefix == "SLURM" || prefix == "LOCKSTEP" {
			env = append(env, pair)
		}
	}
	runScripts(t, "testdata/cluster", env...)
}

func runScripts(t *testing.T, dir string, env ...string) {
	testscript.Run(t, testscript.Params{
		Dir:                 dir,
		RequireExplicitExec: true,
		Cmds:                map[string]func(*testscript.TestScript, bool, []string){"status": status},
		Setup: func(e *testscript.Env) error {
			e.Vars = append(e.Vars, env...)
			return nil
		},
	})
}

// status is the script command "status N ARGS...", which expects lockstep to exit with N.
func status(ts *testscript.TestScript, _ bool, args []string) {
	exit, failed := errors.AsType[*exec.ExitError](ts.Exec("lockstep", args[1:]...))
	if !failed || strconv.Itoa(exit.ExitCode()) != args[0] {
		ts.Fatalf("want exit status %s, got %v", args[0], exit)
	}
}
