package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/cluster"
)

var (
	counter atomic.Int64
	count   = cluster.Register("conformance.count", func(_ context.Context, add int64) (int64, error) {
		return counter.Add(add), nil
	})

	echo = cluster.Register("conformance.echo", func(_ context.Context, in map[string][]byte) (map[string][]byte, error) {
		in["gpus"] = []byte(os.Getenv("CUDA_VISIBLE_DEVICES"))
		return in, nil
	})

	misbehave = cluster.Register("conformance.misbehave", func(ctx context.Context, how string) (struct{}, error) {
		switch how {
		case "panic":
			panic("out of ideas")
		case "exit":
			fmt.Fprintln(os.Stderr, "last words")
			os.Exit(7)
		case "hang":
			<-ctx.Done()
		}
		return struct{}{}, errors.New("no such luck")
	})

	listen = cluster.Register("conformance.listen", func(_ context.Context, port int) (struct{}, error) {
		_, err := net.Listen("tcp", ":"+strconv.Itoa(port)) // until the job ends
		return struct{}{}, err
	})

	dial = cluster.Register("conformance.dial", func(ctx context.Context, address string) (struct{}, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return struct{}{}, err
		}
		return struct{}{}, conn.Close()
	})
)

// testWorkers shares one job among the tests of what runs on workers.
func (s *suite) testWorkers(t *testing.T) {
	workers := s.start(t, cluster.Request{
		Roles:     []cluster.Role{role("", 2*len(s.nodes), 0, 1)},
		Placement: cluster.Spread,
	}).Workers
	for _, test := range []struct {
		name string
		run  func(*testing.T, []*cluster.Worker)
	}{
		{"Commands", testCommands},
		{"Failures", testFailures},
		{"Cancel", testCancel},
		{"Ports", testPorts},
		{"Functions", testFunctions},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, workers) })
	}
}

func testCommands(t *testing.T, workers []*cluster.Worker) {
	awkward := "a b; $(echo c) `d` \"e' *\n\xff"
	outputs := make([]bytes.Buffer, len(workers))
	err := cluster.RunAll(bounded(t), workers, func(w *cluster.Worker) cluster.Command {
		return cluster.Command{Args: []string{"printf", "%d %s", strconv.Itoa(w.Index), awkward}, Stdout: &outputs[w.Index]}
	})
	for i := range outputs {
		if got := outputs[i].String(); err != nil || got != fmt.Sprint(i, " ", awkward) {
			t.Errorf("worker %d printed %q, %v", i, got, err)
		}
	}

	var stdout, stderr bytes.Buffer
	err = workers[0].Run(bounded(t), cluster.Command{
		Args: []string{"sh", "-c", `cat; head -c 3000000 /dev/zero; echo "$MOOD $(pwd)" >&2`},
		Env:  []string{"MOOD=calm"}, Dir: "/usr", Stdout: &stdout, Stderr: &stderr,
	})
	if err != nil || stdout.Len() != 3000000 || stderr.String() != "calm /usr\n" {
		t.Errorf("got %d bytes, %q and %v", stdout.Len(), &stderr, err)
	}
}

func testFailures(t *testing.T, workers []*cluster.Worker) {
	for _, c := range []struct {
		args []string
		code int
		want string
	}{
		{[]string{"sh", "-c", "exit 3"}, 3, "exited with status 3"},
		{[]string{"sh", "-c", "kill -9 $$"}, 137, "killed by SIGKILL"},
		{[]string{"no such program"}, 127, "not found"},
		{[]string{"/usr"}, 126, "permission denied"},
	} {
		w := workers[len(workers)-1]
		err := w.Run(bounded(t), cluster.Command{Args: c.args})
		wantError(t, err, w.String(), c.want)
		if exit, ok := errors.AsType[*cluster.ExitError](err); !ok || exit.Code != c.code || exit.Worker != w {
			t.Errorf("%q: got %#v, want code %d", c.args, err, c.code)
		}
	}

	err := cluster.RunAll(bounded(t), workers, func(w *cluster.Worker) cluster.Command {
		return cluster.Command{Args: []string{"test", strconv.Itoa(w.Index), "=", "0"}}
	})
	if err == nil || strings.Count(err.Error(), "status 1") != len(workers)-1 {
		t.Errorf("want every failure listed, got %v", err)
	}
}

// testCancel checks that a command and its children end with its context.
func testCancel(t *testing.T, workers []*cluster.Worker) {
	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	pids, failed := launch(ctx, t, workers[0], `sleep 600 & echo $$ $!; wait`)
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	output(t, workers[0], untilDead(pids))
}

func testPorts(t *testing.T, workers []*cluster.Worker) {
	server, client := workers[len(workers)-1], workers[0]
	port, err := server.FreePort(bounded(t))
	if err == nil {
		_, err = listen.Call(bounded(t), server, port)
	}
	if err == nil {
		_, err = dial.Call(bounded(t), client, net.JoinHostPort(server.Node.Address, strconv.Itoa(port)))
	}
	if err != nil {
		t.Error(err)
	}
}

func testFunctions(t *testing.T, workers []*cluster.Worker) {
	ctx, first, second := bounded(t), workers[0], workers[1]
	var pool cluster.Pool[int64]
	for range 10 {
		pool.Add(ctx, first, func(ctx context.Context) (int64, error) { return count.Call(ctx, first, 2) })
	}
	for result := range pool.All(ctx) {
		if result.Err != nil {
			t.Error(result.Err)
		}
	}
	for w, want := range map[*cluster.Worker]int64{first: 20, second: 0} {
		if got, err := count.Call(ctx, w, 0); got != want || err != nil {
			t.Errorf("%v counted %d, %v; want %d", w, got, err, want)
		}
	}

	large := bytes.Repeat([]byte("data"), 1<<19)
	got, err := echo.Call(ctx, second, map[string][]byte{"large": large})
	if err != nil || !bytes.Equal(got["large"], large) || string(got["gpus"]) != second.GPUs[0] {
		t.Errorf("got %d bytes and GPUs %q, %v", len(got["large"]), got["gpus"], err)
	}

	cancelled, cancel := context.WithCancelCause(ctx)
	go cancel(io.ErrNoProgress)
	if _, err := misbehave.Call(cancelled, first, "hang"); !errors.Is(err, io.ErrNoProgress) {
		t.Errorf("a cancelled call gave %v", err)
	}
	_, err = misbehave.Call(ctx, first, "fail")
	wantError(t, err, first.String(), "no such luck")
	_, err = misbehave.Call(ctx, first, "panic")
	wantError(t, err, first.String(), "out of ideas")

	_, err = misbehave.Call(ctx, first, "exit")
	wantError(t, err, first.String(), "status 7", "last words")
	_, err = count.Call(ctx, first, 0)
	wantError(t, err, "status 7")
	if _, err := count.Call(ctx, second, 0); err != nil {
		t.Errorf("one worker's crash took another down: %v", err)
	}
}
