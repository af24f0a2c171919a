package launch_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/local"
	"github.com/lockstep/lockstep/launch"
)

func TestMain(m *testing.M) {
	cluster.Init()
	// Launchers that meet keep a secret in the home directory.
	home, err := os.MkdirTemp("", "home")
	if err = errors.Join(err, os.Setenv("HOME", home), os.Unsetenv("XDG_CONFIG_HOME")); err != nil {
		panic(err)
	}
	defer os.RemoveAll(home)
	m.Run()
}

// A run is a job in the background, whose ranks can meet in the directory $DIR.
type run struct {
	t       *testing.T
	dir     string
	lines   *bufio.Scanner
	seen    []string
	signals chan os.Signal
	cancel  func()
	err     error
}

// prelude defines two shell functions: await waits for a file, and idle waits for ever but lets traps run.
const prelude = `await() { until [ -e "$DIR/$1" ]; do sleep 0.01; done; }; idle() { while :; do sleep 0.05; done 2>/dev/null; }; `

func shell(count int, script string) launch.Job {
	return launch.Job{Roles: []launch.Role{{Count: count, Command: []string{"sh", "-c", prelude + script}}}}
}

func start(t *testing.T, engine cluster.Engine, job launch.Job) *run {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	out, in := io.Pipe()
	r := &run{t: t, dir: t.TempDir(), lines: bufio.NewScanner(out), signals: make(chan os.Signal, 8), cancel: cancel}
	for i := range job.Roles {
		job.Roles[i].Env = append(job.Roles[i].Env, "DIR="+r.dir)
	}
	go func() {
		r.err = launch.Run(ctx, engine, job, launch.Options{Stdout: in, Stderr: in, Signals: r.signals})
		in.Close()
	}()
	return r
}

// matching returns the lines so far that hold a text, sorted.
func (r *run) matching(text string) []string {
	return slices.Sorted(slices.Values(slices.DeleteFunc(slices.Clone(r.seen), func(line string) bool { return !strings.Contains(line, text) })))
}

// await reads until the given number of lines hold a text.
func (r *run) await(count int, text string) []string {
	r.t.Helper()
	for len(r.matching(text)) < count {
		if !r.lines.Scan() {
			r.t.Fatalf("the job ended before %d of %q: %v\n%s", count, text, r.err, strings.Join(r.seen, "\n"))
		}
		r.seen = append(r.seen, r.lines.Text())
	}
	return r.matching(text)
}

// end waits for the job, and checks its exit code and that its error holds each text.
func (r *run) end(code int, texts ...string) {
	r.t.Helper()
	for r.lines.Scan() {
		r.seen = append(r.seen, r.lines.Text())
	}
	failure, failed := errors.AsType[*launch.Failure](r.err)
	if code == 0 && r.err != nil || code != 0 && (!failed || failure.Code != code) {
		r.t.Fatalf("want code %d, got %#v: %v\n%s", code, failure, r.err, strings.Join(r.seen, "\n"))
	}
	for _, text := range texts {
		if !strings.Contains(r.err.Error(), text) {
			r.t.Errorf("the error lacks %q:\n%v", text, r.err)
		}
	}
}

// refused waits for a launcher that must print nothing and fail with a text.
func (r *run) refused(text string) {
	r.t.Helper()
	for r.lines.Scan() {
		r.t.Errorf("got %q", r.lines.Text())
	}
	if r.err == nil || !strings.Contains(r.err.Error(), text) {
		r.t.Errorf("got %v, want %q", r.err, text)
	}
}

// release creates the file "end", so that the ranks which await it continue.
func (r *run) release() {
	r.t.Helper()
	if err := os.WriteFile(filepath.Join(r.dir, "end"), nil, 0o600); err != nil {
		r.t.Fatal(err)
	}
}

func (r *run) want(text string, lines ...string) {
	r.t.Helper()
	if got := r.matching(text); !slices.Equal(got, lines) {
		r.t.Errorf("got %q, want %q", got, lines)
	}
}

func TestRolesFormOneWorldAndLocalRankIsTheDevice(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "10,2,5,7")
	command := []string{"sh", "-c", `echo ":$RANK/$WORLD_SIZE $LOCAL_RANK $ROLE_NAME $ROLE_RANK/$ROLE_WORLD_SIZE $CUDA_VISIBLE_DEVICES@$LOCKSTEP_DEVICE"`}
	r := start(t, &local.Engine{}, launch.Job{Roles: []launch.Role{
		{Name: "a", Count: 2, Command: command, Resources: cluster.Resources{GPUs: 1}},
		{Name: "b", Count: 1, Command: command, Resources: cluster.Resources{GPUs: 1}},
		{Name: "c", Count: 2, Command: command, Resources: cluster.Resources{GPUs: 0.5}, Env: []string{"RANK=9"}},
		{Name: "d", Count: 1, Command: command},
	}})
	r.end(0)
	r.want(":", "[a 0] :0/6 0 a 0/2 2,5,7@0", "[a 1] :1/6 1 a 1/2 2,5,7@1", "[b 0] :2/6 2 b 0/1 2,5,7@2",
		"[c 0] :3/6 3 c 0/2 10@0", "[c 1] :4/6 4 c 1/2 10@0", "[d 0] :5/6 5 d 0/1 @")
}

func TestTheFirstFailureIsBlamedAndTheRestStopped(t *testing.T) {
	t.Parallel()
	r := start(t, &local.Engine{}, shell(3, `
		trap 'echo saved; exit 3' TERM; touch $DIR/$RANK
		[ $RANK = 1 ] || idle
		await 0; await 2; seq 100 >&2; exit 7`))
	r.end(7, "rank 1 on ", "exited with status 7", "\n  81\n", "\n  100")
	r.want("saved", "[0] saved", "[2] saved")
}

func TestTheCauseOfASecondaryFailureIsBlamed(t *testing.T) {
	t.Parallel()
	const peerLost = `echo 'RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4321' >&2`
	start(t, &local.Engine{}, shell(2, `
		if [ $RANK = 0 ]; then `+peerLost+`; touch $DIR/gone; exit 1; fi
		await gone; sleep 0.3; echo 'ValueError: bad batch' >&2; exit 5`)).end(5, "rank 1 on ", "bad batch")

	// A rank that leaves early with success is no failure, so only the secondary failure can be reported.
	start(t, &local.Engine{}, shell(2, `[ $RANK = 1 ] || { `+peerLost+`; exit 4; }`)).end(4, "rank 0 on ", "closed by peer")
}

func TestDeathsAreNamed(t *testing.T) {
	t.Parallel()
	start(t, &local.Engine{}, shell(1, `echo step 9; kill -KILL $$`)).end(137, "killed by SIGKILL, likely for running out of memory", "its output ends:\n  step 9")
	start(t, &local.Engine{}, shell(1, `ulimit -c 0; kill -SEGV $$`)).end(139, "killed by SIGSEGV")
	start(t, &local.Engine{}, launch.Job{Roles: []launch.Role{{Count: 1, Command: []string{"no such program"}}}}).end(127, "not found")
}

func TestSignals(t *testing.T) {
	t.Parallel()
	job := shell(2, `trap 'echo got USR1' USR1; trap 'sleep 0.2; echo saved; exit 0' INT TERM; echo ready; idle`)
	job.MaxRestarts = 1
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		r := start(t, &local.Engine{}, job)
		r.await(2, "ready")
		r.signals <- syscall.SIGUSR1
		r.await(2, "got USR1")
		r.signals <- signal
		r.end(128+int(signal), "stopped by SIG")
		r.want("saved", "[0] saved", "[1] saved")
	}
}

func TestRanksThatWillNotStopAreKilled(t *testing.T) {
	t.Parallel()
	job := shell(1, `trap 'echo no' INT TERM; echo ready; idle`)
	job.Grace = time.Hour
	r := start(t, &local.Engine{}, job)
	r.await(1, "ready")
	r.signals <- syscall.SIGINT
	r.await(1, "[0] no")
	r.signals <- syscall.SIGINT
	r.end(130)

	job.Grace = 100 * time.Millisecond
	r = start(t, &local.Engine{}, job)
	r.await(1, "ready")
	r.signals <- syscall.SIGTERM
	r.end(143)
	r.want("warning", "warning: killing 1 rank that did not stop within the grace period of 100ms")
}

func TestAProgramUnderADeadShellHasItsGrace(t *testing.T) {
	t.Parallel()
	r := start(t, &local.Engine{}, shell(1, `(trap 'sleep 0.3; echo saved; exit' TERM; echo ready; idle); echo unreached`))
	r.await(1, "ready")
	r.signals <- syscall.SIGTERM
	r.end(143)
	r.want("[0]", "[0] ready", "[0] saved")
}

func TestACheckpointAfterSIGUSR1IsNeitherCutShortNorRestarted(t *testing.T) {
	t.Parallel()
	job := shell(2, `trap '[ $RANK = 1 ] || { sleep 0.5; echo saved; }; exit 99' USR1; echo ready; idle`)
	job.MaxRestarts = 1
	r := start(t, &local.Engine{}, job)
	r.await(2, "ready")
	r.signals <- syscall.SIGUSR1
	r.end(99)
	r.want("saved", "[0] saved")
}

func TestRestartsBeginWithNothingLeftOver(t *testing.T) {
	t.Parallel()
	job := shell(1, `
		[ -e $DIR/daemon ] && kill -0 $(cat $DIR/daemon) 2>/dev/null && echo attempt has a leftover process
		echo attempt $TORCHELASTIC_RESTART_COUNT of $TORCHELASTIC_MAX_RESTARTS; echo port $MASTER_PORT
		rm -f $DIR/daemon; perl -e 'setpgrp; open F, ">$ENV{DIR}/new"; print F $$; close F; rename "$ENV{DIR}/new", "$ENV{DIR}/daemon"; sleep 600' &
		await daemon; [ $TORCHELASTIC_RESTART_COUNT = 2 ]`)
	job.MaxRestarts, job.LogDir, job.ID = 5, t.TempDir(), "a/b"
	r := start(t, &local.Engine{}, job)
	r.end(0)
	r.want("] attempt ", "[0] attempt 0 of 5", "[0] attempt 1 of 5", "[0] attempt 2 of 5")
	if ports := slices.Compact(r.matching("] port ")); len(ports) != 3 {
		t.Errorf("the attempts share a port: %q", ports)
	}
	if log, err := os.ReadFile(filepath.Join(job.LogDir, "a_b_0/attempt_1/0/stdout.log")); !strings.HasPrefix(string(log), "attempt 1 of 5\n") {
		t.Errorf("the log has %q, %v", log, err)
	}

	job.MaxRestarts = 1
	r = start(t, &local.Engine{}, job)
	r.end(1)
	r.want("restart", "restart 1 of 1")
}

func TestTwoJobsCannotHaveOnePort(t *testing.T) {
	t.Parallel()
	first := start(t, &local.Engine{}, shell(1, `echo port $MASTER_PORT; await end`)) // Its rank never binds the port.
	job := shell(1, `echo port $MASTER_PORT`)
	job.MasterPort, _ = strconv.Atoi(strings.TrimPrefix(first.await(1, "port")[0], "[0] port "))
	start(t, &local.Engine{}, job).refused("is in use by another job")
	first.release()
	first.end(0)

	job.Roles[0].Command, job.MaxRestarts = shell(1, `echo port $MASTER_PORT; [ $TORCHELASTIC_RESTART_COUNT = 1 ]`).Roles[0].Command, 1
	next := start(t, &local.Engine{}, job)
	next.end(0)
	next.want("] port", first.seen[0], first.seen[0])
}

func TestCtrlCThatEndsTheReaderTooLeavesTheRanksTheirGrace(t *testing.T) {
	t.Parallel()
	out, in, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer in.Close()
	dir, signals := t.TempDir(), make(chan os.Signal, 1)
	job := shell(1, `trap 'echo saving; await closed; echo unread; sleep 0.2; touch $DIR/saved; exit' INT; echo ready; idle`)
	job.Roles[0].Env = []string{"DIR=" + dir}
	go func() {
		lines := bufio.NewScanner(out)
		lines.Scan()
		signals <- syscall.SIGINT
		lines.Scan()
		if err := errors.Join(out.Close(), os.WriteFile(filepath.Join(dir, "closed"), nil, 0o600)); err != nil {
			t.Error(err)
		}
	}()
	err = launch.Run(t.Context(), &local.Engine{}, job, launch.Options{Stdout: in, Signals: signals})
	if _, unsaved := os.Stat(filepath.Join(dir, "saved")); fmt.Sprint(err) != "stopped by SIGINT" || unsaved != nil {
		t.Errorf("got %v and %v", err, unsaved)
	}
}

func TestStall(t *testing.T) {
	t.Parallel()
	job := shell(3, `case $RANK in 0) printf 'step 1\n\r10%%\r20%%' >&2;; 1) exit;; esac; idle`)
	job.StallTimeout = 2 * time.Second
	host, _ := os.Hostname()
	start(t, &local.Engine{}, job).end(124, "no rank has printed for 2s", "ago: 20%\n", "rank 1 on "+host+", which has finished: nothing")

	job = shell(2, `[ $RANK = 0 ] || { await end; exit; }; for i in $(seq 30); do printf .; sleep 0.1; done; touch $DIR/end`)
	job.StallTimeout = 2 * time.Second
	start(t, &local.Engine{}, job).end(0)
}

func TestAFloodDoesNotWaitForTheReader(t *testing.T) {
	t.Parallel()
	r := start(t, &local.Engine{}, shell(1, `yes $(printf %0999d 0) | head -n 20000; touch $DIR/done`))
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if _, err := os.Stat(filepath.Join(r.dir, "done")); err == nil {
			break
		} else if time.Now().After(deadline) {
			t.Fatal("the rank is blocked")
		}
	}
	if r.end(0); len(r.seen) != 20000 {
		t.Errorf("got %d lines", len(r.seen))
	}
}

// A fakeCluster has several nodes, each of which is a local engine. Their agents can be killed.
type fakeCluster []*local.Engine

func (r fakeCluster) Nodes(context.Context) (nodes []cluster.Node, _ error) {
	for i := range r {
		room := cluster.Resources{CPUs: 1}
		nodes = append(nodes, cluster.Node{Name: fmt.Sprint("node", i), Address: fmt.Sprint("127.0.0.", i+1), Total: room, Free: room})
	}
	return nodes, nil
}

func (r fakeCluster) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	nodes, _ := r.Nodes(ctx)
	var parts []*cluster.Allocation
	all := &cluster.Allocation{Release: func(ctx context.Context) (err error) {
		for _, part := range parts {
			err = errors.Join(err, part.Release(ctx))
		}
		return err
	}}
	for i := range claim.Bundles {
		part, err := r[i].Allocate(ctx, cluster.Claim{Bundles: claim.Bundles[i : i+1], Args: claim.Args})
		if err != nil {
			return nil, errors.Join(err, all.Release(ctx))
		}
		part.Agents[0].Node = nodes[i]
		parts, all.Agents = append(parts, part), append(all.Agents, part.Agents[0])
	}
	return all, nil
}

func TestLosingANode(t *testing.T) {
	t.Parallel()
	job := shell(2, `
		echo "try $TORCHELASTIC_RESTART_COUNT: $RANK/$WORLD_SIZE node $GROUP_RANK/$GROUP_WORLD_SIZE at $MASTER_ADDR"
		[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { echo agent $PPID; idle; }`)
	loseTheFirst := func(least, most, restarts int) *run {
		job.MinNodes, job.Nodes, job.MaxRestarts = least, most, restarts
		r := start(t, fakeCluster{{}, {}}, job)
		pid, _ := strconv.Atoi(strings.TrimPrefix(r.await(4, "agent ")[0], "[0] agent "))
		if pid <= 1 || syscall.Kill(pid, syscall.SIGKILL) != nil {
			t.Fatalf("cannot kill the agent in %q", r.seen)
		}
		return r
	}

	r := loseTheFirst(1, 8, 0)
	r.end(0)
	r.want("try 1", "[0] try 1: 0/2 node 0/1 at 127.0.0.2", "[1] try 1: 1/2 node 0/1 at 127.0.0.2")

	r = loseTheFirst(2, 2, 1)
	r.end(0)
	r.want("try 1: 3", "[3] try 1: 3/4 node 1/2 at 127.0.0.1")

	loseTheFirst(2, 8, 0).end(1, "lost node node0")
}

func TestASignalBetweenAttemptsPreventsTheRestart(t *testing.T) {
	t.Parallel()
	job := shell(1, `[ $RANK = 0 ] || { echo agent $PPID; idle; }; await frozen; exit 3`)
	job.Nodes, job.MaxRestarts, job.Grace = 2, 1, 10*time.Millisecond
	r := start(t, fakeCluster{{}, {}}, job)
	pid, _ := strconv.Atoi(strings.TrimPrefix(r.await(1, "agent ")[0], "[1] agent "))
	if pid <= 1 || syscall.Kill(pid, syscall.SIGSTOP) != nil || os.WriteFile(filepath.Join(r.dir, "frozen"), nil, 0o600) != nil {
		t.Fatalf("cannot freeze the agent in %q", r.seen)
	}
	r.await(1, "warning: killing")
	time.Sleep(100 * time.Millisecond) // for the launcher to begin clearing the frozen node
	r.signals <- syscall.SIGTERM
	for range 100 {
		if len(r.signals) > 0 {
			time.Sleep(50 * time.Millisecond)
		}
	}
	if err := syscall.Kill(pid, syscall.SIGCONT); err != nil {
		t.Fatal(err)
	}
	r.end(3)
	r.want("restart")
}

func TestCancellingKillsAtOnce(t *testing.T) {
	t.Parallel()
	r := start(t, &local.Engine{}, shell(1, `trap '' TERM; echo $$; idle`))
	pid, _ := strconv.Atoi(strings.TrimPrefix(r.await(1, "[0]")[0], "[0] "))
	r.cancel()
	for r.lines.Scan() {
		t.Errorf("got %q", r.lines.Text())
	}
	if !errors.Is(r.err, context.Canceled) || syscall.Kill(pid, 0) == nil {
		t.Errorf("got %v, or rank %d lives", r.err, pid)
	}
}
