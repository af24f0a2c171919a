package slurm

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/internal/agent"
	"github.com/lockstep/lockstep/cluster/internal/conformance"
	"github.com/lockstep/lockstep/internal/hint"
)

// The tests in this file need the testbed.
var testbed = os.Getenv("LOCKSTEP_TESTBED")

// wholeCluster are salloc's options for all that the testbed has.
var wholeCluster = []string{"--nodes=3", "--exclusive", "--no-kill"}

func TestMain(m *testing.M) {
	cluster.Init()
	os.Exit(m.Run())
}

// needCluster returns a context with room for a loaded machine.
func needCluster(t *testing.T) context.Context {
	if testbed == "" {
		t.Skip("it needs a cluster; run make test-cluster")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func output(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", args, err, out)
	}
	return strings.TrimSpace(string(out))
}

// enterJob gives the rest of a test the environment of a real allocation, and returns its id.
// A child of the test is in it already.
func enterJob(t *testing.T, options ...string) string {
	if enclosingJob() != "" {
		return enclosingJob()
	}
	salloc := exec.Command("salloc", append(options, "sh", "-c", "env | grep ^SLURM_; echo; read _")...)
	input, err := salloc.StdinPipe()
	must(t, err)
	stdout, err := salloc.StdoutPipe()
	must(t, err)
	must(t, salloc.Start())
	t.Cleanup(func() {
		input.Close()
		_ = salloc.Wait()
	})
	for lines := bufio.NewScanner(stdout); lines.Scan() && lines.Text() != ""; {
		name, value, _ := strings.Cut(lines.Text(), "=")
		t.Setenv(name, value)
	}
	if enclosingJob() == "" {
		t.Fatalf("salloc %q failed", options)
	}
	return enclosingJob()
}

// The last task of an array has the array's own id.
func TestRequeueLeavesTheRestOfAnArrayAlone(t *testing.T) {
	ctx := needCluster(t)
	array := output(t, "sbatch", "--parsable", "--array=0-1", "--requeue", "--time=9", "--output=/dev/null", "--wrap=sleep 600")
	states := func() string { return output(t, "squeue", "--noheader", "--array", "--sort=i", "--format=%K %T") }
	await := func(want string) {
		t.Helper()
		for states() != want {
			if ctx.Err() != nil {
				t.Fatalf("the tasks are\n%s\nwant\n%s", states(), want)
			}
			time.Sleep(100 * time.Millisecond)
		}
	}
	defer await("")
	defer output(t, "scancel", array)
	await("0 RUNNING\n1 RUNNING")
	output(t, "scontrol", "update", "JobId="+array+"_1", "TimeLimit=5")

	t.Setenv("SLURM_JOB_ID", array)
	t.Setenv("SLURM_ARRAY_JOB_ID", array)
	t.Setenv("SLURM_ARRAY_TASK_ID", "1")
	left, err := new(Engine).TimeLeft(ctx)
	if err != nil || left > 5*time.Minute {
		t.Errorf("the task has %v left: %v", left, err)
	}
	must(t, new(Engine).Requeue(ctx))
	await("0 RUNNING\n1 PENDING")
}

// bothWays runs a test outside an allocation and inside one, and checks that it leaves nothing.
func bothWays(t *testing.T, test func(context.Context, *testing.T)) {
	needCluster(t)
	for _, where := range []string{"outside", "inside"} {
		t.Run(where, func(t *testing.T) {
			if where == "inside" {
				enterJob(t, wholeCluster...)
			}
			t.Cleanup(func() { awaitLeftovers(t, "") })
			test(needCluster(t), t)
		})
	}
}

// leftovers lists the engine's jobs, steps, clients and files. Slurm goes on listing a step that
// gave up waiting, but without a number or resources. A plan that killed ranks leave is the loader's.
func leftovers(t *testing.T) string {
	t.Helper()
	script := `squeue --noheader --format=%j | grep lockstep; ps -eo args | grep -E '^(salloc|srun|sbcast) .*lockstep' | cut -c-70
		[ -z "$SLURM_JOB_ID" ] || scontrol show step "$SLURM_JOB_ID" | grep -oE '^StepId=[0-9]+[.][0-9]+'
		for n in 0 1 2; do "$LOCKSTEP_TESTBED" on node$n find /tmp "$LOCKSTEP_TESTBED_SMALL" -maxdepth 1 -name 'lockstep-*' ! -name '*-plan-*'; done`
	return output(t, "sh", "-c", script)
}

func awaitLeftovers(t *testing.T, want string) {
	t.Helper()
	for start := time.Now(); leftovers(t) != want; time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			t.Fatalf("there is\n%s\nwant\n%s", leftovers(t), want)
		}
	}
}

func claimOf(t *testing.T, bundles ...cluster.Bundle) cluster.Claim {
	id, err := agent.NewIdentity()
	must(t, err)
	return cluster.Claim{Bundles: bundles, Args: agent.Args(id.Key, time.Minute)}
}

func bundle(node string, cpus, gpus float64) cluster.Bundle {
	return cluster.Bundle{Node: node, Resources: cluster.Resources{CPUs: cpus, GPUs: gpus}}
}

// hold allocates bundles until the test ends, and describes each agent as "host:GPUs".
func hold(ctx context.Context, t *testing.T, e *Engine, bundles ...cluster.Bundle) string {
	t.Helper()
	held, err := e.Allocate(ctx, claimOf(t, bundles...))
	must(t, err)
	t.Cleanup(func() { must(t, held.Release(context.WithoutCancel(ctx))) })
	var agents []string
	for _, a := range held.Agents {
		greeting, err := agent.ParseGreeting(a.Greeting)
		if err != nil || greeting.Host != a.Node.Name {
			t.Errorf("the agent on %s greets with %+v, %v", a.Node.Name, greeting, err)
		}
		agents = append(agents, greeting.Host+":"+greeting.GPUs)
	}
	return strings.Join(agents, " ")
}

// listed describes each node as "name: free of total", with a star on the head.
func listed(ctx context.Context, t *testing.T, e *Engine) (lines []string) {
	t.Helper()
	nodes, err := e.Nodes(ctx)
	must(t, err)
	for _, n := range nodes {
		if n.Head {
			n.Name += "*"
		}
		lines = append(lines, fmt.Sprintf("%s: %v of %v", n.Name, n.Free, n.Total))
	}
	return lines
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, want %#v", got, want)
	}
}

func wantError(t *testing.T, err error, message, fix string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), message) || !strings.Contains(hint.Of(err), fix) {
		t.Errorf("got %v with the hint %q, want %q and %q", err, hint.Of(err), message, fix)
	}
}

func TestConformance(t *testing.T) {
	bothWays(t, func(_ context.Context, t *testing.T) {
		conformance.Run(t, conformance.Setup{Engine: &Engine{}, Nodes: 3, Queued: enclosingJob() == ""})
	})
}

func TestJobOptions(t *testing.T) {
	ctx := needCluster(t)
	e := &Engine{Partition: "short", Account: "a;b$(c)", Time: 61 * time.Second}
	wantEqual(t, hold(ctx, t, e, bundle("node2", 0.5, 0.25), bundle("node1", 0, 0)), "node2:0 node1:0")
	wantEqual(t, output(t, "squeue", "--noheader", "--format=%P %a %l"), "short a;b$(c) 2:00")
	wantEqual(t, listed(ctx, t, e), []string{
		"node1: 1 CPU, 1 GPU of 2 CPUs, 2 GPUs",
		"node2: 1 CPU, 1 GPU, 1 ssd of 2 CPUs, 2 GPUs, 1 ssd",
	})

	output(t, "scontrol", "update", "NodeName=node0", "State=DRAIN", "Reason=State=IDLE is a lie")
	defer output(t, "scontrol", "update", "NodeName=node0", "State=RESUME")
	wantEqual(t, listed(ctx, t, &Engine{}), listed(ctx, t, e))
}

// TestPartOfTheCluster uses a job whose options, left in the environment, would suit no step.
func TestPartOfTheCluster(t *testing.T) {
	ctx, e := needCluster(t), &Engine{}
	job := enterJob(t, "--nodelist=node1,node2", "--ntasks=4", "--gpus=3", "--mem=1G")
	t.Run("more GPUs than the other node has", func(t *testing.T) {
		wantEqual(t, hold(ctx, t, e, bundle("", 1, 2)), "node1:0,1")
		wantEqual(t, listed(ctx, t, e)[0], "node1*: 1 CPU of 2 CPUs, 2 GPUs")
	})
	wantEqual(t, hold(ctx, t, e, bundle("node1", 1, 1)), "node1:0")
	wantEqual(t, hold(ctx, t, e, bundle("node1", 1, 1)), "node1:1")
	wantEqual(t, hold(ctx, t, e, bundle("node2", 0, 0), bundle("node1", 0, 0)), "node2:0 node1:0,1")
	wantEqual(t, listed(ctx, t, e), []string{"node1*: nothing of 2 CPUs, 2 GPUs", "node2: 2 CPUs, 1 GPU of 2 CPUs, 1 GPU"})
	wantEqual(t, output(t, "squeue", "--noheader", "--format=%i"), job)

	_, err := e.Allocate(ctx, claimOf(t, bundle("node0", 1, 0)))
	wantError(t, err, "can never fit", "")

	t.Setenv("SLURM_JOB_ID", "999999")
	_, err = e.Nodes(ctx)
	wantError(t, err, "SLURM_JOB_ID is 999999", "unset")
}

func TestHopelessJobs(t *testing.T) {
	ctx := needCluster(t)
	_, err := (&Engine{Partition: "short", Time: time.Hour}).Allocate(ctx, claimOf(t, bundle("", 1, 0)))
	if wantError(t, err, "for the reason Partition", "a shorter Time"); !errors.Is(err, cluster.ErrNeverFits) {
		t.Errorf("%v is not ErrNeverFits", err)
	}
	_, err = (&Engine{Partition: "long"}).Nodes(ctx)
	wantError(t, err, `no partition named "long"`, "main, short")

	t.Setenv("SALLOC_CONSTRAINT", "nothing")
	_, err = (&Engine{}).Allocate(ctx, claimOf(t, bundle("", 1, 0)))
	wantError(t, err, "Invalid feature", "")
	wantEqual(t, leftovers(t), "")
}

func TestShipping(t *testing.T) {
	bothWays(t, func(ctx context.Context, t *testing.T) {
		others := []cluster.Bundle{bundle("node1", 1, 0), bundle("node2", 1, 0)}
		program, err := os.ReadFile(os.Args[0])
		must(t, err)
		e := &Engine{Binary: filepath.Join(t.TempDir(), "only on node0, $(and) not executable")}
		must(t, os.WriteFile(e.Binary, append(program, make([]byte, 8<<20)...), 0o600))

		refused := func(claim cluster.Claim, message, fix string) {
			t.Helper()
			_, err := e.Allocate(ctx, claim)
			wantError(t, err, message, fix)
			wantEqual(t, leftovers(t), "")
		}
		crash := claimOf(t, others...)
		crash.Args[1] = "$(nonsense)"
		refused(crash, "Exited with exit code 1", "")

		t.Setenv("LOCKSTEP_SLURM_TMPDIR", os.Getenv("LOCKSTEP_TESTBED_SMALL"))
		refused(claimOf(t, others...), "node1", "room for the binary")

		partial := filepath.Join(os.Getenv("LOCKSTEP_TESTBED_SCRATCH"), "only-node1")
		output(t, testbed, "on", "node1", "mkdir", "-p", partial)
		t.Setenv("LOCKSTEP_SLURM_TMPDIR", partial)
		refused(claimOf(t, others...), "node2", "")
		wantEqual(t, output(t, testbed, "on", "node1", "ls", partial), "")

		t.Setenv("LOCKSTEP_SLURM_TMPDIR", "")
		wantEqual(t, hold(ctx, t, e, others...), "node1: node2:")
		if left := leftovers(t); strings.Contains(left, "/tmp/lockstep-") {
			t.Errorf("the binary is still on disk:\n%s", left)
		}
	})
}

func TestCancelWhileWaiting(t *testing.T) {
	bothWays(t, func(ctx context.Context, t *testing.T) {
		hold(ctx, t, &Engine{}, bundle("node1", 2, 0))
		before := leftovers(t)
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		claim := claimOf(t, bundle("node1", 1, 0))
		claim.Waiting = func(reason string) { cancel(errors.New(reason)) }
		_, err := (&Engine{}).Allocate(ctx, claim)
		if enclosingJob() == "" {
			wantError(t, err, "is queued (Resources)", "")
		} else {
			wantError(t, err, "other steps of Slurm job", "")
		}
		wantEqual(t, leftovers(t), before)
	})
}

// TestKillDriver runs again in a child, which is killed at each stage of an allocation.
func TestKillDriver(t *testing.T) {
	const stageVariable = "LOCKSTEP_TEST_STAGE"
	if os.Getenv(stageVariable) != "" {
		claim := claimOf(t, bundle("node1", 1, 0), bundle("node2", 1, 0))
		claim.Waiting = func(string) { fmt.Println("waiting") }
		_, err := (&Engine{}).Allocate(needCluster(t), claim)
		must(t, err)
		fmt.Println("started")
		time.Sleep(time.Minute)
		return
	}

	bothWays(t, func(ctx context.Context, t *testing.T) {
		for _, stage := range []string{"shipping", "started", "waiting"} {
			driver := exec.CommandContext(ctx, os.Args[0], "-test.run=^TestKillDriver$")
			driver.Env = append(os.Environ(), stageVariable+"="+stage)
			switch stage {
			case "shipping": // holds the driver there, with the binary on the nodes
				slow := t.TempDir()
				script := "#!/bin/sh\n/usr/bin/sbcast \"$@\" && echo shipping >/proc/$PPID/fd/1 && exec sleep 60\n"
				must(t, os.WriteFile(filepath.Join(slow, "sbcast"), []byte(script), 0o700))
				driver.Env = append(driver.Env, "PATH="+slow+":"+os.Getenv("PATH"))
			case "waiting":
				hold(ctx, t, &Engine{}, bundle("node1", 2, 0))
			}
			before := leftovers(t)
			stdout, err := driver.StdoutPipe()
			must(t, err)
			must(t, driver.Start())
			said, _ := bufio.NewReader(stdout).ReadBytes('\n')
			during := leftovers(t)
			_ = driver.Process.Kill()
			_ = driver.Wait()
			if string(bytes.TrimSpace(said)) != stage || during == before {
				t.Fatalf("the driver said %q, want %q; there was\n%s", said, stage, during)
			}
			awaitLeftovers(t, before)
		}
	})
}

// TestLoseNodes leaves the cluster broken, so it comes last.
func TestLoseNodes(t *testing.T) {
	needCluster(t)
	conformance.RunLast(t, conformance.Setup{Engine: &Engine{}, Nodes: 3})
}
