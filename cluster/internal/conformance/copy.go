package conformance

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/cluster"
)

// weightsSize is more than the small disk holds, and twice what the buffers between the driver
// and the last node do.
const weightsSize = 32 << 20

// listing prints the names, modes, links and contents under the working directory.
const listing = `find . | LC_ALL=C sort | while read -r f; do
echo "$f" $(ls -ld "$f" | cut -c1-10) $(readlink "$f") $([ -f "$f" ] && cksum <"$f"); done`

// newModel makes a directory to copy, and returns its path and its listing.
func newModel(t *testing.T) (path, listed string) {
	t.Helper()
	path = t.TempDir()
	weights := make([]byte, weightsSize)
	_, _ = rand.Read(weights)
	if err := os.WriteFile(filepath.Join(path, "weights"), weights, 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("sh", "-ec", "mkdir -p empty bin; echo true >bin/run; chmod 751 bin/run; ln -s bin/run link\n"+listing)
	cmd.Dir = path
	out, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return path, strings.TrimSpace(string(out))
}

// newPath returns an unused path on one of the testbed's disks: SCRATCH, SHARED or SMALL.
func (s *suite) newPath(t *testing.T, disk string) string {
	if len(s.nodes) == 1 {
		return filepath.Join(t.TempDir(), "copy")
	}
	return filepath.Join(os.Getenv("LOCKSTEP_TESTBED_"+disk), rand.Text())
}

func wantListing(t *testing.T, w *cluster.Worker, path, want string) {
	t.Helper()
	if got := output(t, w, fmt.Sprintf("cd '%s' && %s", path, listing)); got != want {
		t.Errorf("%v holds\n%s\nwant\n%s", w, got, want)
	}
}

// wantNoWeights checks that the large file left no trace, under any name.
func (s *suite) wantNoWeights(t *testing.T, node, path string) {
	t.Helper()
	got, err := s.on(node, "ls", "-A", path).Output()
	if err != nil || string(got) != "bin\nempty\nlink\n" {
		t.Errorf("%s holds %q, %v", node, got, err)
	}
}

// A meter counts what the driver writes to an engine's connections.
type meter struct {
	cluster.Engine
	written atomic.Int64
}

type meteredConn struct {
	net.Conn
	meter *meter
}

func (c meteredConn) Write(p []byte) (int, error) {
	c.meter.written.Add(int64(len(p)))
	return c.Conn.Write(p)
}

func (m *meter) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	allocation, err := m.Engine.Allocate(ctx, claim)
	if err != nil {
		return nil, err
	}
	for i, a := range allocation.Agents {
		allocation.Agents[i].Dial = func(ctx context.Context, port int) (conn net.Conn, err error) {
			if a.Dial != nil {
				conn, err = a.Dial(ctx, port)
			} else {
				conn, err = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(a.Node.Address, fmt.Sprint(port)))
			}
			return meteredConn{conn, m}, err
		}
	}
	return allocation, nil
}

func (s *suite) testCopy(t *testing.T) {
	engine := &meter{Engine: s.Engine}
	job, err := cluster.StartOnNodes(bounded(t), engine, cluster.Selection{})
	closing(t, job, err)
	src, listed := newModel(t)

	// check copies to dst, and wants so many nodes to write and the data to be sent so many times.
	check := func(dst string, writers int, times int64) {
		t.Helper()
		engine.written.Store(0)
		report, err := job.Copy(bounded(t), cluster.Copy{Src: src, Dst: dst})
		if err != nil {
			t.Fatal(err)
		}
		if extra := engine.written.Load() - times*weightsSize; extra < 0 || extra > weightsSize/50 {
			t.Errorf("the driver sent %d bytes, want about %d", engine.written.Load(), times*weightsSize)
		}
		wrote := 0
		for i, n := range report.Nodes {
			wrote += min(n.Files, 1)
			wantListing(t, job.Workers[i], dst, listed)
		}
		if wrote != writers {
			t.Errorf("want %d nodes to write, got %+v", writers, report.Nodes)
		}
	}
	separate := s.newPath(t, "SCRATCH")
	check(separate, len(s.nodes), 1)
	check(separate, 0, 0)
	output(t, job.Workers[len(s.nodes)-1], fmt.Sprintf("printf damaged 1<>'%s/weights'", separate))
	check(separate, 1, 1)

	shared := s.newPath(t, "SHARED")
	check(shared, 1, 1)
	if !s.Outside {
		src = shared
		check(shared, 0, 0)
	}
}

func (s *suite) testCopyFaults(t *testing.T) {
	job := s.startOnNodes(t, cluster.Selection{})
	src, listed := newModel(t)

	if len(s.nodes) > 1 {
		small := s.newPath(t, "SMALL")
		_, err := job.Copy(bounded(t), cluster.Copy{Src: src, Dst: small})
		for _, node := range s.nodes {
			wantError(t, err, node.Name+": "+small+"/weights: no space left on device")
			s.wantNoWeights(t, node.Name, small)
		}
	}

	// The victim has a node on either side, if there are three.
	victim, dst := job.Workers[len(s.nodes)/2], s.newPath(t, "SCRATCH")
	pid := output(t, victim, "echo $PPID")
	kill := sync.OnceFunc(func() { must(t, s.on(victim.Node.Name, "sh", "-c", "kill -9 "+pid)) })
	_, err := job.Copy(bounded(t), cluster.Copy{Src: src, Dst: dst, Progress: func(_ string, done, total int64) {
		if done > total*3/4 {
			kill()
		}
	}})
	wantLost(t, err, victim.Node.Name)
	if runtime.GOOS == "linux" { // elsewhere a hidden file stays until the next copy
		s.wantNoWeights(t, victim.Node.Name, dst)
	}
	for _, w := range job.Workers {
		if w != victim {
			wantListing(t, w, dst, listed)
		}
	}
}
