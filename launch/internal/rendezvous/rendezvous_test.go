package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch/internal/rendezvous/transport"
	"github.com/lockstep/lockstep/launch/internal/signals"
)

func TestMain(m *testing.M) {
	// With this secret, the tests create no file in the home directory.
	if err := os.Setenv(transport.SecretVariable, "for the tests"); err != nil {
		panic(err)
	}
	m.Run()
}

// newConfig describes a job at a free port of this machine, with one rank on each node.
func newConfig(t *testing.T, minNodes, maxNodes int) Config {
	probe, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer probe.Close()
	return Config{
		Host: "127.0.0.1", Port: probe.Addr().(*net.TCPAddr).Port, JobID: t.Name(), MinNodes: minNodes, MaxNodes: maxNodes,
		NodeRank: AnyNodeRank, Roles: []string{"trainer"},
		JoinTimeout: time.Minute, LastCall: time.Millisecond, LostAfter: time.Minute, Grace: time.Minute,
	}
}

// A fakeLauncher is a member whose node has one rank. The rank is no process, but runs until it is
// signalled, killed, or given an exit.
type fakeLauncher struct {
	host    *Host
	signals chan os.Signal // for the launcher
	printed chan string
	started chan World
	exit    chan Exit

	done    chan struct{} // closed when the member's Run has returned
	outcome Outcome
	err     error
}

func startLauncher(t *testing.T, config Config, nodeName string) *fakeLauncher {
	t.Helper()
	l := &fakeLauncher{
		signals: make(chan os.Signal, 1), printed: make(chan string, 8), started: make(chan World, 8),
		exit: make(chan Exit, 1), done: make(chan struct{}),
	}
	config.NodeName = nodeName
	config.Printf = func(format string, args ...any) { l.printed <- hint.Textf(format, args...).String() }
	member, host, err := Join(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	if l.host = host; host != nil {
		t.Cleanup(host.StopListening)
	}
	go func() {
		defer close(l.done)
		defer member.Close()
		l.outcome, l.err = member.Run(t.Context(), l, l.signals, nil)
	}()
	return l
}

const freePort = 40000

func (l *fakeLauncher) ReservePort(_ context.Context, wanted int) (int, error) {
	return cmp.Or(wanted, freePort), nil
}

func (l *fakeLauncher) Ranks(world World, index int) map[int]Rank {
	l.started <- world
	return map[int]Rank{index: l}
}

func (l *fakeLauncher) Clear(context.Context) error { return nil }

func (l *fakeLauncher) Run(ctx context.Context, onPipeData func(string, []byte)) Exit {
	onPipeData("reports", []byte("started"))
	select {
	case exit := <-l.exit:
		return exit
	case <-ctx.Done():
		return Exit{Code: signals.ExitCode(syscall.SIGKILL)}
	}
}

func (l *fakeLauncher) Signal(signal syscall.Signal)  { l.exit <- Exit{Code: signals.ExitCode(signal)} }
func (l *fakeLauncher) LastLine() (string, time.Time) { return "step 1", time.Unix(1, 0) }

// A rankRun is a call of RunRank in the background.
type rankRun struct {
	events  chan string
	signals chan syscall.Signal
	done    chan struct{}
	exit    Exit
	err     error
}

// runRank returns once the rank of a node has started.
func runRank(ctx context.Context, t *testing.T, host *Host, attempt, node int) *rankRun {
	t.Helper()
	r := &rankRun{events: make(chan string, 8), signals: make(chan syscall.Signal, 1), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		r.exit, r.err = host.RunRank(ctx, RankRequest{
			Attempt: attempt, MasterPort: freePort, Node: node, Rank: node, Signals: r.signals,
			OnPipeData: func(pipe string, data []byte) { r.events <- pipe + ": " + string(data) },
			OnPrinted:  func(line string) { r.events <- line },
		})
	}()
	if got := receive(t, r.events); got != "reports: started" {
		t.Fatalf("the rank's first event is %q", got)
	}
	return r
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing has arrived")
	}
	return value
}

func awaitMembers(t *testing.T, host *Host, wantNames ...string) {
	t.Helper()
	if err := host.AwaitMembers(t.Context()); err != nil {
		t.Fatal(err)
	}
	checkActive(t, host, wantNames...)
}

func checkActive(t *testing.T, host *Host, wantNames ...string) {
	t.Helper()
	var names []string
	for _, node := range host.ActiveNodes() {
		names = append(names, node.Name)
	}
	if !slices.Equal(names, wantNames) {
		t.Fatalf("the active nodes are %q, want %q", names, wantNames)
	}
}

func checkError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestAJobFromJoiningToItsOutcome(t *testing.T) {
	config := newConfig(t, 2, 2)
	first, second := startLauncher(t, config, "a"), startLauncher(t, config, "b")
	host := first.host
	if host == nil || second.host != nil {
		t.Fatalf("the hosts are %v and %v", host, second.host)
	}
	awaitMembers(t, host, "a", "b")
	for wanted, want := range map[int]int{0: freePort, 1234: 1234, config.Port: freePort} {
		if got, err := host.ReservePort(t.Context(), wanted); got != want || err != nil {
			t.Errorf("asked for port %d, and got %d, %v", wanted, got, err)
		}
	}

	failing, stopped := runRank(t.Context(), t, host, 0, 0), runRank(t.Context(), t, host, 0, 1)
	if got, want := receive(t, second.started), (World{MasterPort: freePort, Roles: [][]string{{"trainer"}, {"trainer"}}}); !reflect.DeepEqual(got, want) {
		t.Errorf("the world is %+v, want %+v", got, want)
	}
	if got := receive(t, failing.events); got != "step 1" {
		t.Errorf("the rank printed %q", got)
	}
	exit := Exit{Code: 7, Reason: "exited with status 7", Stderr: []string{"oops"}}
	first.exit <- exit
	stopped.signals <- syscall.SIGTERM
	receive(t, failing.done)
	receive(t, stopped.done)
	if !reflect.DeepEqual(failing.exit, exit) || stopped.exit.Code != 143 || errors.Join(failing.err, stopped.err) != nil {
		t.Errorf("the ranks ended as %+v and %+v", failing, stopped)
	}

	fmt.Fprintln(host, "restart 1 of 1")
	if host.PrepareRestart(t.Context()) {
		t.Error("a node was taken for lost")
	}
	ctx, kill := context.WithCancel(t.Context())
	killed := runRank(ctx, t, host, 1, 1)
	kill()
	if receive(t, killed.done); killed.exit.Code != 137 {
		t.Errorf("the killed rank ended as %+v", killed.exit)
	}

	outcome := Outcome{Failure: &exampleFailure, Summary: []byte(`{"attempts":2}`)}
	host.Finish(outcome)
	for _, l := range []*fakeLauncher{first, second} {
		receive(t, l.done)
		if printed := receive(t, l.printed); printed != "restart 1 of 1" || l.err != nil || !reflect.DeepEqual(l.outcome, outcome) {
			t.Errorf("a launcher printed %q, and ended with %+v, %v", printed, l.outcome, l.err)
		}
	}
}

func TestTheHostIsFirstAndTheOthersAreInOrderOfTheirNames(t *testing.T) {
	config := newConfig(t, 4, 4)
	host := startLauncher(t, config, "node99").host
	for _, name := range []string{"node10", "node9", "node9"} {
		startLauncher(t, config, name)
	}
	awaitMembers(t, host, "node99", "node9", "node10", "node9 (2)")
}

func TestASpareTakesThePlaceOfAMemberThatLeaves(t *testing.T) {
	config := newConfig(t, 2, 2)
	host, leaving := startLauncher(t, config, "a").host, startLauncher(t, config, "b")
	awaitMembers(t, host, "a", "b")
	running := runRank(t.Context(), t, host, 0, 1)
	startLauncher(t, config, "c")
	unused := startLauncher(t, config, "d")

	leaving.signals <- syscall.SIGINT
	if got := receive(t, host.Departures()); got != (Departure{"b", syscall.SIGINT}) {
		t.Errorf("the departure is %+v", got)
	}
	receive(t, running.done)
	receive(t, leaving.done)
	if failure, _ := errors.AsType[*Failure](leaving.err); running.exit.Code != 130 || failure == nil || failure.Code != 130 {
		t.Errorf("the rank ended as %+v, and its launcher with %v", running.exit, leaving.err)
	}
	if !host.PrepareRestart(t.Context()) {
		t.Error("the loss was not reported")
	}
	checkActive(t, host, "a", "c")

	fmt.Fprintln(host, "a rank's output")
	host.Finish(Outcome{})
	receive(t, unused.done)
	if printed := receive(t, unused.printed); !strings.Contains(printed, "waits as a spare") || len(unused.printed) > 0 {
		t.Errorf("the unused spare printed %q, and %d more lines", printed, len(unused.printed))
	}
	if failure := unused.outcome.Failure; failure == nil || !strings.Contains(failure.Error(), "nothing ran here") {
		t.Errorf("the unused spare ended with %+v", unused.outcome)
	}
}

func TestEachEndNoticesTheLossOfTheOther(t *testing.T) {
	config := newConfig(t, 2, 2)
	host, member := startLauncher(t, config, "a").host, startLauncher(t, config, "b")
	awaitMembers(t, host, "a", "b")
	running := runRank(t.Context(), t, host, 0, 1)
	host.roster.activeMembers()[1].conn.lines.Abort()

	receive(t, running.done)
	if lost, _ := errors.AsType[*cluster.LostError](running.err); lost == nil || lost.Node != "b" {
		t.Errorf("the host got %v", running.err)
	}
	receive(t, member.done) // The member returns only after it has stopped its rank.
	checkError(t, member.err, "lost the launcher at "+config.endpoint())
}

func TestAMemberLeavesRatherThanStartARankThatIsNotItsOwn(t *testing.T) {
	valid := World{MasterPort: freePort, Roles: [][]string{{"trainer"}}}
	for name, request := range map[string]startRank{
		"another rank":   {World: valid, Rank: 1},
		"another node":   {World: valid, Node: 1},
		"no port":        {World: World{Roles: valid.Roles}},
		"too many ranks": {World: World{MasterPort: freePort, Roles: [][]string{{"a", "b"}}}},
		"too many nodes": {World: World{MasterPort: freePort, Roles: [][]string{{"a"}, {"b"}}}},
	} {
		l := startLauncher(t, newConfig(t, 1, 1), "a")
		l.host.roster.connectedMembers()[0].conn.send(request)
		if receive(t, l.done); !errors.Is(l.err, errWrongNumbering) {
			t.Errorf("%s: got %v", name, l.err)
		}
	}
}

func TestALauncherWithOtherOptionsIsRejected(t *testing.T) {
	config := newConfig(t, 2, 2)
	config.NodeRank = 0
	host := startLauncher(t, config, "a").host

	other := config
	other.MinNodes, other.MaxNodes, other.NodeRank = 1, 3, AnyNodeRank
	_, _, err := Join(t.Context(), other)
	checkError(t, err, "the host expects 2 nodes with given ranks, and this launcher 1 to 3 nodes")
	if failure, _ := errors.AsType[*Failure](err); failure == nil || !slices.Contains(failure.Fix, any(hint.Option("ID"))) {
		t.Errorf("the fix has lost the name of its option: %#v", failure)
	}

	config.NodeName = "b"
	_, _, err = Join(t.Context(), config)
	checkError(t, err, "the launchers on a and b both have node rank 0")
	checkError(t, host.AwaitMembers(t.Context()), "both have node rank 0")
}

func TestALauncherOfAnotherReleaseIsRefused(t *testing.T) {
	config := newConfig(t, 2, 2)
	listener, err := net.Listen("tcp", config.endpoint())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	newer := transport.NewIdentity(protocolVersion+1, config.JobID, config.Program)
	go transport.Serve(listener, newer, time.Minute, func(*transport.Conn) { t.Error("the launcher was accepted") })

	_, _, err = Join(t.Context(), config)
	checkError(t, err, "from another release of Lockstep")
	if fix := hint.Of(err); !strings.Contains(fix, "install the same release") {
		t.Errorf("the fix is %q", fix)
	}
}

func TestWaitingForOtherLaunchersTimesOut(t *testing.T) {
	config := newConfig(t, 2, 2)
	config.JoinTimeout, config.NodeRank, config.Printf = 50*time.Millisecond, 1, t.Logf
	_, _, err := Join(t.Context(), config)
	checkError(t, err, "found no launcher at "+config.endpoint())

	config.NodeRank = 0
	checkError(t, startLauncher(t, config, "a").host.AwaitMembers(t.Context()), "only 1 of 2 launchers came")
}
