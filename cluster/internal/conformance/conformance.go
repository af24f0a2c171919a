// Package conformance is the one test suite that every engine must pass.
//
// It expects nodes with at least two CPUs and exactly two GPUs each, which may be pretend, and
// one unit of the custom resource "ssd" on the last node alone. With more than one node it needs
// the control of the testbed.
package conformance

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

// patience bounds everything that should be prompt, with room for a loaded machine.
const patience = 90 * time.Second

// A Setup describes an engine under test. Its TestMain must begin with cluster.Init.
type Setup struct {
	Engine cluster.Engine
	Nodes  int // how many it has

	Fractions bool // jobs can share a GPU
	Outside   bool // the tests run on no node, and cannot reach the nodes' ports or the testbed
	// Queued says that a job without resources must wait for those that hold all the CPUs.
	Queued bool
}

// Run runs the tests that leave the cluster as it was, each as a subtest.
func Run(t *testing.T, setup Setup) {
	s := newSuite(t, setup)
	t.Run("Nodes", s.testNodes)
	t.Run("NeverFits", s.testNeverFits)
	t.Run("Together", s.testTogether)
	t.Run("Spread", s.testSpread)
	t.Run("Fractions", s.testFractions)
	t.Run("Busy", s.testBusy)
	t.Run("Workers", s.testWorkers)
	t.Run("Copy", s.testCopy)
	if !s.Outside {
		t.Run("CopyFaults", s.testCopyFaults)
		t.Run("Stranger", s.testStranger)
		t.Run("Close", s.testClose)
		t.Run("KillAgent", s.testKillAgent)
		t.Run("KillDriver", s.testKillDriver)
	}
}

// RunLast kills the second node and cuts off the third, so no other test can follow it.
func RunLast(t *testing.T, setup Setup) {
	newSuite(t, setup).testLoseNodes(t)
}

type suite struct {
	Setup
	nodes []cluster.Node
}

func newSuite(t *testing.T, setup Setup) *suite {
	nodes, err := setup.Engine.Nodes(t.Context())
	if err != nil || len(nodes) != setup.Nodes {
		t.Fatalf("want %d nodes, got %+v, %v", setup.Nodes, nodes, err)
	}
	return &suite{setup, nodes}
}

func (s *suite) last() cluster.Node { return s.nodes[len(s.nodes)-1] }

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func (s *suite) start(t *testing.T, request cluster.Request) *cluster.Job {
	t.Helper()
	job, err := cluster.Start(bounded(t), s.Engine, request)
	return closing(t, job, err)
}

func (s *suite) startOnNodes(t *testing.T, selection cluster.Selection) *cluster.Job {
	t.Helper()
	job, err := cluster.StartOnNodes(bounded(t), s.Engine, selection)
	return closing(t, job, err)
}

func closing(t *testing.T, job *cluster.Job, err error) *cluster.Job {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := job.Close(); err != nil {
			t.Errorf("closing the job: %v", err)
		}
	})
	return job
}

// output runs a shell script on a worker, and returns what it printed without the last newline.
func output(t *testing.T, w *cluster.Worker, script string) string {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if err := w.Run(bounded(t), cluster.Command{Args: []string{"sh", "-c", script}, Stdout: &stdout, Stderr: &stderr}); err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	return strings.TrimSuffix(stdout.String(), "\n")
}

// on makes a command that runs on a node without the engine.
func (s *suite) on(node string, args ...string) *exec.Cmd {
	if len(s.nodes) == 1 {
		return exec.Command(args[0], args[1:]...)
	}
	return testbed(append([]string{"on", node}, args...)...)
}

func testbed(args ...string) *exec.Cmd { return exec.Command(os.Getenv("LOCKSTEP_TESTBED"), args...) }

func must(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd.Args, err, out)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got %v, want an error with %q", err, part)
		}
	}
}
