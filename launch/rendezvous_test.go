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

// rendezvousJob returns a job whose launchers meet at a free port of this machine.
func rendezvousJob(t *testing.T, minNodes, maxNodes int, script string) launch.Job {
	probe, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer probe.Close()
	job := shell(2, `echo "try $TORCHELASTIC_RESTART_COUNT: $RANK/$WORLD_SIZE"; `+script)
	job.MinNodes, job.Nodes, job.ID = minNodes, maxNodes, t.Name()
	job.Rendezvous = &launch.Rendezvous{Host: "127.0.0.1", Port: probe.Addr().(*net.TCPAddr).Port, NodeRank: -1, LastCall: time.Millisecond}
	return job
}

// launcher starts a launcher with a copy of the job. Its node rank may be -1 for any.
func launcher(t *testing.T, job launch.Job, nodeRank int) *run {
	rendezvous := *job.Rendezvous
	rendezvous.NodeRank = nodeRank
	job.Rendezvous, job.Roles = &rendezvous, append([]launch.Role(nil), job.Roles...)
	return start(t, &local.Engine{}, job)
}

func TestLaunchersRestartTogetherAndAllReportTheFailure(t *testing.T) {
	t.Parallel()
	job := rendezvousJob(t, 2, 2, `[ $RANK = 3 ] || idle; sleep 0.5; echo oops >&2; exit 7`)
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
	job := rendezvousJob(t, 1, 2, `[ $TORCHELASTIC_RESTART_COUNT = 3 ] || idle`)
	host := launcher(t, job, -1)
	host.await(1, "try 0: 1/2")

	member := launcher(t, job, -1)
	member.await(1, "try 1: 3/4")
	member.signals <- syscall.SIGTERM
	member.end(143, "stopped by SIGTERM")
	host.await(1, "try 2: 1/2")

	member = launcher(t, job, -1)
	member.end(0)
	host.end(0)
	member.want("try", "[2] try 3: 2/4", "[3] try 3: 3/4")
}

func TestTheJobEndsWithItsHost(t *testing.T) {
	t.Parallel()
	job := rendezvousJob(t, 2, 2, `idle`)
	job.MaxRestarts = 3
	host, member := launcher(t, job, 0), launcher(t, job, 1)
	member.await(2, "try 0")
	host.signals <- syscall.SIGTERM
	member.end(143, "stopped by SIGTERM")
	host.end(143)
	host.want("restart")
}

func TestLaunchersOfOtherJobsAreRefused(t *testing.T) {
	t.Parallel()
	job := rendezvousJob(t, 1, 3, `idle`)
	host := launcher(t, job, -1)
	host.await(2, "try 0")

	other := job
	other.ID = "another"
	launcher(t, other, -1).refused("belongs to another job")
	other.ID, other.Rendezvous = job.ID, &launch.Rendezvous{Host: "127.0.0.1", Port: job.Rendezvous.Port, Program: "another"}
	launcher(t, other, -1).refused("runs another command")
	other = job
	other.Nodes = 4
	launcher(t, other, -1).end(1, "the host expects 1 to 3 nodes")

	if conn, err := net.DialTimeout("tcp", "127.0.0.2:"+strconv.Itoa(job.Rendezvous.Port), time.Second); err == nil {
		conn.Close()
		t.Error("the host listens on more than its loopback endpoint")
	}
	conn, err := net.Dial("tcp", "127.0.0.1:"+strconv.Itoa(job.Rendezvous.Port))
	if err != nil {
		t.Fatal(err)
	}
	_, _ = conn.Write([]byte(`{"Kind":"launcherSignalled","Body":{"Signal":15}}` + "\n"))
	conn.Close()

	host.signals <- syscall.SIGINT
	host.end(130)
	host.want("try 1")
}

func TestAStaticJobKeepsItsPort(t *testing.T) {
	t.Parallel()
	job := rendezvousJob(t, 2, 2, `echo port $MASTER_PORT; await end`)
	job.MasterPort = job.Rendezvous.Port
	host, member := launcher(t, job, 0), launcher(t, job, 1)
	port := strings.TrimPrefix(host.await(2, "port")[0], "[0] port ")
	if member.await(2, "port "+port); port == strconv.Itoa(job.Rendezvous.Port) {
		t.Errorf("the ranks meet at the endpoint's port %s", port)
	}

	other := job
	other.ID = "another"
	launcher(t, other, 0).refused("belongs to another job")
	launcher(t, other, 1).refused("belongs to another job")
	launcher(t, job, 0).refused("a job is already running")
	host.release()
	member.release()
	host.end(0)
	member.end(0)
}

func TestASpareLearnsNothingAndNeverSucceeds(t *testing.T) {
	t.Parallel()
	for code, ending := range []string{`exit 0`, `echo private >&2; exit 1`} {
		job := rendezvousJob(t, 1, 1, `await end; `+ending)
		job.MaxRestarts = 1
		host := launcher(t, job, -1)
		host.await(2, "try 0")
		spare := launcher(t, job, -1)
		spare.await(1, "waits as a spare")
		host.release()
		host.end(code)
		spare.end(1, "nothing ran here")
		if len(spare.seen) != 1 || strings.Contains(spare.err.Error(), "private") {
			t.Errorf("the spare got %q and %v", spare.seen, spare.err)
		}
	}
}

func TestASpareReplacesALostNodeInOneRestart(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ minNodes, hostRank, memberRank int }{{1, -1, -1}, {2, -1, -1}, {2, 0, 1}} {
		job := rendezvousJob(t, c.minNodes, 2, `[ $TORCHELASTIC_RESTART_COUNT = 1 ] || idle`)
		job.MaxRestarts, job.Rendezvous.LastCall = 1, time.Minute
		host := launcher(t, job, c.hostRank)
		awaitHost(t, job)
		member := launcher(t, job, c.memberRank)
		member.await(2, "try 0")
		spare := launcher(t, job, c.memberRank)
		spare.await(1, "waits as a spare")
		member.cancel()
		host.end(0)
		spare.end(0)
		host.want("try 1", "[0] try 1: 0/4", "[1] try 1: 1/4")
	}
}

// awaitHost returns once a launcher listens at the job's endpoint.
func awaitHost(t *testing.T, job launch.Job) {
	for range 3000 {
		if conn, err := net.Dial("tcp", "127.0.0.1:"+strconv.Itoa(job.Rendezvous.Port)); err == nil {
			conn.Close()
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
	t.Fatal("no launcher listens")
}

func TestSIGTERMToAFinishedNodeLetsTheOthersSave(t *testing.T) {
	t.Parallel()
	for finished := range 2 {
		job := rendezvousJob(t, 2, 2, `[ $GROUP_RANK = `+strconv.Itoa(finished)+` ] || { await end; echo saved; }; printf ended`)
		launchers := []*run{launcher(t, job, 0), launcher(t, job, 1)}
		done, saving := launchers[finished], launchers[1-finished]
		done.await(2, "ended") // a line without its end is printed when its rank has ended
		done.signals <- syscall.SIGTERM
		done.await(1, "SIGTERM")
		if finished == 1 {
			done.end(143)
		}
		saving.release()
		if saving.end(0); len(saving.matching("saved")) != 2 {
			t.Errorf("node %d had finished, and the other printed %q", finished, saving.seen)
		}
		if finished == 0 {
			done.end(0)
		}
	}
}

func TestTwoLaunchersWithOneNodeRank(t *testing.T) {
	t.Parallel()
	job := rendezvousJob(t, 2, 2, `idle`)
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
