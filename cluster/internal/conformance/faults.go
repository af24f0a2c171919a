package conformance

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/internal/agent"
)

// family prints the ids of the keeper, the agent, itself, a child, and an orphan that has left
// its process group. Then it waits.
const family = `orphan=$(set -m; sleep 600 >/dev/null 2>&1 & echo $!); sleep 600 &
echo $(ps -o ppid= -p $PPID) $PPID $$ $! $orphan; wait`

const keeperAt, agentAt = 0, 1

// launch starts a script that prints process ids, and returns them and a channel for its end.
func launch(ctx context.Context, t *testing.T, w *cluster.Worker, script string) (pids []string, ended <-chan error) {
	t.Helper()
	r, pipe := io.Pipe()
	result := make(chan error, 1)
	go func() {
		err := w.Run(ctx, cluster.Command{Args: []string{"bash", "-c", script}, Stdout: pipe})
		pipe.CloseWithError(err)
		result <- err
	}()
	line, err := bufio.NewReader(r).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(line), result
}

// untilDead returns a script that waits for processes to die, and lists them if they do not.
func untilDead(pids []string) string {
	return fmt.Sprintf(`for i in $(seq 600); do ps -o stat= -p %[1]s | grep -qv Z || exit 0; sleep 0.1; done
ps -o pid,stat,args -p %[1]s >&2; exit 1`, strings.Join(pids, ","))
}

func (s *suite) wantDead(t *testing.T, node string, pids []string) {
	t.Helper()
	must(t, s.on(node, "sh", "-c", untilDead(pids)))
}

func wantLost(t *testing.T, err error, node string) {
	t.Helper()
	wantError(t, err, node)
	if lost, ok := errors.AsType[*cluster.LostError](err); !ok || lost.Node != node {
		t.Errorf("got %v, want the loss of %s", err, node)
	}
}

func (s *suite) testClose(t *testing.T) {
	job := s.startOnNodes(t, cluster.Selection{Nodes: []string{s.last().Name}})
	pids, ended := launch(bounded(t), t, job.Workers[0], family)
	if len(pids) != 5 || s.on(s.last().Name, append([]string{"bash", "-c", `for p; do kill -0 $p || exit; done`, "-"}, pids...)...).Run() != nil {
		t.Fatalf("want five live processes, got %q", pids)
	}
	if err := job.Close(); err != nil {
		t.Error(err)
	}
	if err := <-ended; !errors.Is(err, cluster.ErrClosed) {
		t.Errorf("got %v", err)
	}
	s.wantDead(t, s.last().Name, pids)
}

func (s *suite) testKillAgent(t *testing.T) {
	for _, victim := range []int{keeperAt, agentAt} {
		job := s.startOnNodes(t, cluster.Selection{})
		w := job.Workers[len(job.Workers)-1]
		pids, ended := launch(bounded(t), t, w, family)
		must(t, s.on(w.Node.Name, "sh", "-c", "kill -9 "+pids[victim]))
		wantLost(t, <-ended, w.Node.Name)
		s.wantDead(t, w.Node.Name, pids)
		_, err := w.FreePort(bounded(t))
		wantLost(t, err, w.Node.Name)
		if len(job.Workers) > 1 {
			output(t, job.Workers[0], "true")
		}
		if err := job.Close(); err != nil {
			t.Error(err)
		}
	}
}

// testKillDriver runs again in a child, which holds the whole cluster until it is killed.
func (s *suite) testKillDriver(t *testing.T) {
	const asDriver = "LOCKSTEP_TEST_DRIVER"
	request := cluster.Request{Roles: []cluster.Role{role("", len(s.nodes), 0, 2)}}
	if os.Getenv(asDriver) != "" {
		w := s.start(t, request).Workers[len(s.nodes)-1]
		pids, ended := launch(bounded(t), t, w, family)
		fmt.Println("running on", w.Node.Name, strings.Join(pids, " "))
		t.Fatal(<-ended)
	}

	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	driver := exec.CommandContext(bounded(t), os.Args[0], "-test.run", only)
	driver.Env = append(os.Environ(), asDriver+"=1")
	stdout, err := driver.StdoutPipe()
	if err == nil {
		err = driver.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	var printed, fields []string
	for lines := bufio.NewScanner(stdout); fields == nil && lines.Scan(); {
		printed = append(printed, lines.Text())
		if rest, ok := strings.CutPrefix(lines.Text(), "running on "); ok {
			fields = strings.Fields(rest)
		}
	}
	_ = driver.Process.Kill()
	if err := driver.Wait(); fields == nil {
		t.Fatalf("the driver ended with %v:\n%s", err, strings.Join(printed, "\n"))
	}
	s.wantDead(t, fields[0], fields[1:])
	s.start(t, request) // its GPUs are free again
}

func (s *suite) testLoseNodes(t *testing.T) {
	job := s.startOnNodes(t, cluster.Selection{Patience: cluster.Patience{LostAfter: 6 * time.Second}})
	survivor, killed, cut := job.Workers[0], job.Workers[1], job.Workers[2]

	_, ended := launch(bounded(t), t, killed, family)
	must(t, testbed("kill", killed.Node.Name))
	wantLost(t, <-ended, killed.Node.Name)

	pids, ended := launch(bounded(t), t, cut, family)
	must(t, testbed("cut", cut.Node.Name))
	wantLost(t, <-ended, cut.Node.Name)
	s.wantDead(t, cut.Node.Name, pids)

	output(t, survivor, "true")
}

// A spy remembers the agents that an engine started.
type spy struct {
	cluster.Engine
	agents []cluster.Agent
}

func (s *spy) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	allocation, err := s.Engine.Allocate(ctx, claim)
	if err == nil {
		s.agents = allocation.Agents
	}
	return allocation, err
}

// testStranger knows all that the engine does, which is every public key and port.
func (s *suite) testStranger(t *testing.T) {
	engine := &spy{Engine: s.Engine}
	job, err := cluster.StartOnNodes(bounded(t), engine, cluster.Selection{Nodes: []string{s.last().Name}})
	w := closing(t, job, err).Workers[0]
	greeting, err := agent.ParseGreeting(engine.agents[0].Greeting)
	if err != nil {
		t.Fatal(err)
	}
	if len(s.nodes) == 1 {
		if greeting.Port != 0 {
			t.Errorf("the agent listens on port %d", greeting.Port)
		}
		return
	}

	stranger, err := agent.NewIdentity()
	if err != nil {
		t.Fatal(err)
	}
	stranger.Trust(greeting.Key)
	endpoint := agent.Endpoint{
		Client: agent.NewClient(stranger, new(net.Dialer).DialContext, patience),
		URL:    "https://" + net.JoinHostPort(w.Node.Address, strconv.Itoa(greeting.Port)),
	}
	_, err = agent.Stop.Do(bounded(t), endpoint, true)
	if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("want the agent to hang up on a stranger, got %v", err)
	}
	output(t, w, "true")
}
