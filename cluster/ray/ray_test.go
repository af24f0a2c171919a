package ray

import (
	"bufio"
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/internal/agent"
	"github.com/lockstep/lockstep/cluster/internal/conformance"
)

// The tests in this file need the testbed. Some run again in a child, outside the cluster.
var (
	testbed = os.Getenv("LOCKSTEP_TESTBED")
	outside = os.Getenv("LOCKSTEP_TEST_OUTSIDE") != ""
	setup   = conformance.Setup{Engine: &Engine{}, Nodes: 3, Fractions: true, Outside: outside}
)

func TestMain(m *testing.M) {
	cluster.Init()
	os.Exit(m.Run())
}

// needCluster returns a context with room for a loaded machine, and the testbed's dashboard.
func needCluster(t testing.TB) (context.Context, *dashboard) {
	if testbed == "" {
		t.Skip("it needs a cluster; run make test-cluster")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	d, err := connect(ctx, "", "")
	must(t, err)
	return ctx, d
}

// fromOutside makes a command that runs tests where only the dashboard's port can be reached.
func fromOutside(ctx context.Context, pattern string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, testbed, "outside", os.Args[0], "-test.v", "-test.run", pattern)
	cmd.Env = append(os.Environ(), "LOCKSTEP_TEST_OUTSIDE=1")
	return cmd
}

// leftovers lists the jobs, placement groups and pages that exist.
func leftovers(ctx context.Context, t *testing.T, d *dashboard) (left []string) {
	t.Helper()
	var jobs []record
	must(t, d.call(ctx, http.MethodGet, "/api/jobs/", nil, &jobs))
	for _, job := range jobs {
		if !job.ended() {
			left = append(left, "a job that is "+job.Status)
		}
	}
	var groups struct {
		Data struct {
			Result struct{ Result []struct{ State string } }
		}
	}
	must(t, d.call(ctx, http.MethodGet, "/api/v0/placement_groups?limit=10000", nil, &groups))
	for _, group := range groups.Data.Result.Result {
		if group.State != "REMOVED" {
			left = append(left, "a placement group that is "+group.State)
		}
	}
	logs, err := filepath.Glob("/tmp/ray/session_latest/logs/lockstep-*")
	must(t, err)
	// Ray holds on to a log for as long as a request for it is under way.
	descriptors, err := filepath.Glob("/proc/[0-9]*/fd/*")
	must(t, err)
	for _, descriptor := range descriptors {
		if path, _ := os.Readlink(descriptor); strings.Contains(path, "/logs/lockstep-") {
			left = append(left, "an open "+path)
		}
	}
	return append(left, logs...)
}

func awaitNoLeftovers(ctx context.Context, t *testing.T, d *dashboard) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(200 * time.Millisecond) {
		if left := leftovers(ctx, t, d); left == nil {
			return
		} else if time.Since(start) > time.Minute {
			t.Fatalf("still there: %q", left)
		}
	}
}

func claimOf(t *testing.T, bundles ...cluster.Bundle) cluster.Claim {
	id, err := agent.NewIdentity()
	must(t, err)
	return cluster.Claim{Bundles: bundles, Args: agent.Args(id.Key, time.Minute)}
}

func gpus(n float64, node string) cluster.Bundle {
	return cluster.Bundle{Resources: cluster.Resources{GPUs: n}, Node: node}
}

func TestConformance(t *testing.T) {
	needCluster(t)
	conformance.Run(t, setup)
}

func TestThroughAForwardedPort(t *testing.T) {
	ctx, _ := needCluster(t)
	out, err := fromOutside(ctx, "^TestConformance$/^(Nodes|Workers)$").CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("--- PASS: TestConformance/Workers ")) {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestRefusals(t *testing.T) {
	ctx, d := needCluster(t)
	program, err := os.ReadFile("/proc/self/exe")
	must(t, err)
	binary.LittleEndian.PutUint16(program[18:], uint16(elf.EM_IA_64))
	foreign := filepath.Join(t.TempDir(), "foreign")
	must(t, os.WriteFile(foreign, program, 0o600))
	crash := claimOf(t, gpus(1, "node1"))
	crash.Args = []string{crash.Args[0], "$(nonsense)"}

	for _, c := range []struct {
		binary       string
		claim        cluster.Claim
		message, fix string
	}{
		{"", claimOf(t, gpus(1, ""), gpus(1, ""), gpus(1, ""), gpus(1, "")), "infeasible", ""},
		{"", claimOf(t, cluster.Bundle{Resources: cluster.Resources{Custom: map[string]float64{"ssd": 1}}, Node: "node1"}), "infeasible", ""},
		{"", crash, `node1: the agent exited with status 1 as it started: lockstep agent: ["$(nonsense)"]`, ""},
		{foreign, claimOf(t, gpus(0, "node2")), "node2: cannot run the binary: it is not built for this node's processor", "with Binary"},
	} {
		_, err := (&Engine{Binary: c.binary}).Allocate(ctx, c.claim)
		wantError(t, err, c.message, c.fix)
		if left := leftovers(ctx, t, d); left != nil {
			t.Errorf("%q left %q", c.message, left)
		}
	}
}

// TestWaitingClaims makes claims wait behind one that mixes full and empty bundles.
func TestWaitingClaims(t *testing.T) {
	ctx, d := needCluster(t)
	engine := &Engine{}
	held, err := engine.Allocate(ctx, claimOf(t, gpus(0, ""), gpus(2, ""), cluster.Bundle{Resources: cluster.Resources{CPUs: 1}}))
	must(t, err)
	nodes := map[string]bool{}
	for i, want := range []string{"0,1", "0,1", ""} {
		nodes[held.Agents[i].Node.Name] = true
		if g, err := agent.ParseGreeting(held.Agents[i].Greeting); err != nil || g.GPUs != want || g.Host != held.Agents[i].Node.Name {
			t.Errorf("agent %d on %s greets with %+v, %v; want GPUs %q", i, held.Agents[i].Node.Name, g, err, want)
		}
	}
	if len(nodes) != 3 {
		t.Errorf("three bundles are on %v", nodes)
	}
	busy := held.Agents[1].Node.Name
	before := leftovers(ctx, t, d)

	// A driver that is cancelled cleans up before it returns.
	claim := claimOf(t, gpus(1, busy))
	untilItWaits := func() context.Context {
		ctx, cancel := context.WithCancel(ctx)
		t.Cleanup(cancel)
		claim.Waiting = func(string) { cancel() }
		return ctx
	}
	waiting := untilItWaits()
	_, err = engine.Allocate(waiting, claim)
	if left := leftovers(ctx, t, d); !errors.Is(err, context.Canceled) || len(left) != len(before) {
		t.Errorf("got %v; there is %q, and was %q", err, left, before)
	}

	// One that vanishes leaves that to the shim.
	members, err := d.members(ctx)
	must(t, err)
	// Ray reports what is in use only every few seconds.
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Second) {
		m, _ := members.named(busy)
		if m.Free.GPUs == 0 && m.Free.CPUs == 2 {
			break
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s has %v free", busy, m.Free)
		}
		members, err = d.members(ctx)
		must(t, err)
	}
	request, err := encodeClaim(claim, members, false)
	must(t, err)
	uri, err := d.ship(ctx, "")
	must(t, err)
	j := newJob(d, "lockstep-")
	must(t, j.start(ctx, runtimeEnv{WorkingDir: uri}))
	waiting = untilItWaits()
	_, err = negotiate(waiting, newTunnel(newLink(j)), request, members, claim.Waiting)
	wantError(t, err, "canceled", "")
	wantError(t, j.watch(ctx), "heard nothing from its driver", "")

	must(t, held.Release(ctx))
	if left := leftovers(ctx, t, d); left != nil {
		t.Errorf("still there: %q", left)
	}
}

func TestKillDriverOutside(t *testing.T) {
	ctx, d := needCluster(t)
	if outside {
		job, err := cluster.Start(ctx, &Engine{}, cluster.Request{Roles: []cluster.Role{{Count: 1, Resources: gpus(1, "").Resources}}})
		must(t, err)
		t.Fatal(job.Workers[0].Run(ctx, cluster.Command{
			Args: []string{"sh", "-c", "echo running $(uname -n) $$; exec sleep 600"}, Stdout: os.Stdout,
		}))
	}
	driver := fromOutside(ctx, "^"+t.Name()+"$")
	stdout, err := driver.StdoutPipe()
	must(t, err)
	must(t, driver.Start())
	var node, pid string
	for lines := bufio.NewScanner(stdout); pid == "" && lines.Scan(); {
		if _, err := fmt.Sscanf(lines.Text(), "running %s %s", &node, &pid); err != nil {
			t.Log(lines.Text())
		}
	}
	alive := func() bool { return exec.Command(testbed, "on", node, "test", "-e", "/proc/"+pid).Run() == nil }
	if pid == "" || !alive() {
		t.Fatal("the driver started no command")
	}
	must(t, driver.Process.Kill())
	_ = driver.Wait()
	awaitNoLeftovers(ctx, t, d)
	if alive() {
		t.Error("the command outlived its job")
	}
}

// TestKillActor kills what Ray started to run an agent, as its memory monitor might.
func TestKillActor(t *testing.T) {
	ctx, d := needCluster(t)
	job, err := cluster.StartOnNodes(ctx, &Engine{}, cluster.Selection{ExcludeHead: true})
	must(t, err)
	const script = `up() { ps -o ppid= -p $1; }; kill -9 $(up $(up $PPID)); sleep 60`
	err = job.Workers[0].Run(ctx, cluster.Command{Args: []string{"sh", "-c", script}})
	wantError(t, err, "lost node node1", "")
	must(t, job.Workers[1].Run(ctx, cluster.Command{Args: []string{"true"}}))
	must(t, job.Close())
	awaitNoLeftovers(ctx, t, d)
}

// TestNoSecrets looks for the token and a command's secret wherever Ray or ps would show them.
func TestNoSecrets(t *testing.T) {
	ctx, d := needCluster(t)
	if d.token == "" {
		t.Skip("the cluster has no token")
	}
	_, err := connect(ctx, "", "wrong")
	wantError(t, err, "refused the token", "RAY_AUTH_TOKEN")

	const secret = "a password for the workers"
	job, err := cluster.StartOnNodes(ctx, &Engine{}, cluster.Selection{})
	must(t, err)
	defer job.Close()
	var shown []byte
	for _, target := range []string{"/api/jobs/", "/api/v0/runtime_envs?detail=1"} {
		var text []byte
		must(t, d.call(ctx, http.MethodGet, target, nil, &text))
		shown = append(shown, text...)
	}
	for _, w := range job.Workers {
		var out bytes.Buffer
		must(t, w.Run(ctx, cluster.Command{
			Args: []string{"sh", "-c", "ps -eww -o args; find /tmp/ray/session_latest/logs/ -type f -exec cat {} +"},
			Env:  []string{"PASSWORD=" + secret}, Stdout: &out,
		}))
		shown = append(shown, out.Bytes()...)
	}
	for text, want := range map[string]bool{
		`"entrypoint": "exec python3`: true, "lockstep:keeper": true, "Running entrypoint": true,
		d.token: false, secret: false, "PRIVATE KEY": false,
	} {
		if bytes.Contains(shown, []byte(text)) != want {
			t.Errorf("is %q shown? %v", text, !want)
		}
	}
}

// TestLoseNodes breaks the cluster, so it comes last.
func TestLoseNodes(t *testing.T) {
	needCluster(t)
	conformance.RunLast(t, setup)
}
