package launch_test

import (
	"net"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster/local"
	"github.com/lockstep/lockstep/launch"
)

// meeting returns a job whose launchers meet at a free port of this machine.
func meeting(t *testing.T, least, most int, script string) launch.Job {
	probe, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer probe.Close()
	job := shell(2, `echo "try $TORCHELASTIC_RESTART_COUNT: $RANK/$WORLD_SIZE"; `+script)
	job.MinNodes, job.Nodes, job.ID = least, most, t.Name()
	job.Rendezvous = &launch.Rendezvous{Host: "127.0.0.1", Port: probe.Addr().(*net.TCPAddr).Port, NodeRank: -1, LastCall: time.Millisecond}
	return job
}

// launcher starts one on a copy of the job, at a node rank or -1.
func launcher(t *testing.T, job launch.Job, nodeRank int) *run {
	rendezvous := *job.Rendezvous
	rendezvous.NodeRank = nodeRank
	job.Rendezvous, job.Roles = &rendezvous, append([]launch.Role(nil), job.Roles...)
	return start(t, &local.Engine{}, job)
}

func TestLaunchersRestartTogetherAndAllReportTheFailure(t *testing.T) {
	t.Parallel()
	job := meeting(t, 2, 2, `[ $RANK = 3 ] || idle; sleep 0.5; echo oops >&2; exit 7`)
	job.MaxRestarts = 1
	second, first := launcher(t, job, 1), launcher(t, job, 0)
	for _, r := range []*run{first, second} {
		r.end(7, "rank 3 on ", "exited with status 7", "\n  oops")
		r.want("restart", "restart 1 of 1")
	}
	first.want("try 1", "[0] try 1: 0/4", "[1] try 1: 1/4")
	second.want("try 1", "[2] try 1: 2/4", "[3] try 1: 3/4")
}

func TestAWorldGrowsShrinksAndGrowsAgain(t *testing.T) {
	t.Parallel()
	job := meeting(t, 1, 2, `[ $TORCHELASTIC_RESTART_COUNT = 3 ] || idle`)
	host := launcher(t, job, -1)
	host.await(1, "try 0: 1/2")

	guest := launcher(t, job, -1)
	guest.await(1, "try 1: 3/4")
	guest.signals <- syscall.SIGTERM
	guest.end(143, "stopped by SIGTERM")
	host.await(1, "try 2: 1/2")

	guest = launcher(t, job, -1)
	guest.end(0)
	host.end(0)
	guest.want("try", "[2] try 3: 2/4", "[3] try 3: 3/4")
}

func TestTheJobEndsWithItsHost(t *testing.T) {
	t.Parallel()
	job := meeting(t, 2, 2, `idle`)
	job.MaxRestarts = 3
	host, guest := launcher(t, job, 0), launcher(t, job, 1)
	guest.await(2, "try 0")
	host.signals <- syscall.SIGTERM
	guest.end(143, "stopped by SIGTERM")
	host.end(143)
	host.want("restart")
}

func TestStrangersAreRefused(t *testing.T) {
	t.Parallel()
	job := meeting(t, 1, 3, `idle`)
	host := launcher(t, job, -1)
	host.await(2, "try 0")

	other := job
	other.ID = "another"
	r := launcher(t, other, -1)
	for r.lines.Scan() {
		t.Errorf("got %q", r.lines.Text())
	}
	if r.err == nil || !strings.Contains(r.err.Error(), "belongs to another job") {
		t.Errorf("got %v", r.err)
	}
	other = job
	other.Nodes = 4
	launcher(t, other, -1).end(1, "the host expects 1 to 3 nodes")

	conn, err := net.Dial("tcp", "127.0.0.1:"+strconv.Itoa(job.Rendezvous.Port))
	if err != nil {
		t.Fatal(err)
	}
	_, _ = conn.Write([]byte(`{"Kind":"signalled","Signal":15}` + "\n"))
	conn.Close()

	host.signals <- syscall.SIGINT
	host.end(130)
	host.want("try 1")
}

func TestTwoLaunchersWithOneNodeRank(t *testing.T) {
	t.Parallel()
	job := meeting(t, 2, 2, `idle`)
	for _, r := range []*run{launcher(t, job, 0), launcher(t, job, 0)} {
		r.end(1, "both have node rank 0")
	}
}

func TestRanksDieWithTheirAgentAndKeeper(t *testing.T) {
	t.Parallel()
	// The keeper is stopped, so that only the kernel is left to do the killing.
	r := start(t, &local.Engine{}, shell(1, `sleep 60 & echo pids $! $PPID $(ps -o ppid= -p $PPID); wait`))
	var pids []int
	for _, word := range strings.Fields(r.await(1, "pids")[0])[2:] {
		pid, _ := strconv.Atoi(word)
		pids = append(pids, pid)
	}
	if len(pids) != 3 || min(pids[0], pids[1], pids[2]) <= 1 {
		t.Fatalf("got %q", r.seen)
	}
	child, agent, keeper := pids[0], pids[1], pids[2]
	_ = syscall.Kill(keeper, syscall.SIGSTOP)
	_ = syscall.Kill(agent, syscall.SIGKILL)
	defer func() { _ = syscall.Kill(keeper, syscall.SIGKILL) }()
	for range 500 {
		if state, _ := exec.Command("ps", "-o", "state=", "-p", strconv.Itoa(child)).Output(); len(state) == 0 || state[0] == 'Z' {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
	t.Error("the rank's child lives")
}
