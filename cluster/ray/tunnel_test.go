package ray

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
)

// A rig is a tunnel through a fake dashboard to the shim's real relay, whose one agent is a listener.
type rig struct {
	*fake
	tunnel *tunnel
	agent  *net.TCPListener
	port   int
}

func newRig(t *testing.T, lapse string) *rig {
	if exec.Command("python3", "-c", "import sys; assert sys.version_info >= (3, 10)").Run() != nil {
		t.Skip("the relay needs Python 3.10")
	}
	home := os.Getenv("HOME") // where a version manager may keep Python
	r := &rig{fake: newFake(t)}
	r.job.Status = "RUNNING"
	d, err := connect(t.Context(), r.URL, "")
	must(t, err)
	r.tunnel = newTunnel(newLink(newJob(d, "lockstep-")))
	t.Cleanup(r.tunnel.close)

	r.agent, err = net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	t.Cleanup(func() { r.agent.Close() })
	r.port = r.agent.Addr().(*net.TCPAddr).Port

	relay := exec.CommandContext(t.Context(), "python3", "-Bm", "testdata.relay",
		r.directory, r.tunnel.link.job.id, lapse, strconv.Itoa(r.port))
	relay.Env, relay.Stderr = append(os.Environ(), "HOME="+home), t.Output()
	must(t, relay.Start())
	t.Cleanup(func() { _ = relay.Wait() }) // It is killed as the test ends.
	return r
}

// connect returns both ends of a new stream.
func (r *rig) connect(t *testing.T) (driver, agent net.Conn) {
	t.Helper()
	driver, err := r.tunnel.dial(t.Context(), 0, r.port)
	must(t, err)
	agent, err = r.agent.Accept()
	must(t, err)
	for _, conn := range []net.Conn{driver, agent} {
		must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		t.Cleanup(func() { conn.Close() })
	}
	return driver, agent
}

// exchange sends size bytes each way at once, and checks what arrives.
func exchange(t *testing.T, a, b net.Conn, size int) {
	t.Helper()
	var g errgroup.Group
	for seed, ends := range [][2]net.Conn{{a, b}, {b, a}} {
		sent, got := make([]byte, size), make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(sent)
		g.Go(func() error {
			_, err := ends[0].Write(sent)
			return err
		})
		g.Go(func() error {
			if _, err := io.ReadFull(ends[1], got); err != nil || bytes.Equal(got, sent) {
				return err
			}
			return errors.New("the bytes changed on the way")
		})
	}
	must(t, g.Wait())
}

func TestTunnelSurvivesBrokenRequestsAndKeepsFewPages(t *testing.T) {
	r := newRig(t, "60")
	driver, agent := r.connect(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for range 10 {
			time.Sleep(70 * time.Millisecond)
			r.CloseClientConnections()
		}
	}()
	exchange(t, driver, agent, 40<<20)
	<-done
	exchange(t, driver, agent, 1)

	pages, err := os.ReadDir(filepath.Join(r.directory, r.tunnel.link.job.id))
	must(t, err)
	if len(pages) > 4 || pages[0].Name() == "0" {
		t.Errorf("there are still the pages %v", pages) // two unread, a placeholder and a draft
	}
}

func TestStalledStreamHoldsLittleAndStallsNoOther(t *testing.T) {
	r := newRig(t, "60")
	driver, agent := r.connect(t)
	for _, conn := range []net.Conn{driver, agent} {
		held := 0
		for chunk := make([]byte, 1<<20); ; held += len(chunk) {
			must(t, conn.SetWriteDeadline(time.Now().Add(500*time.Millisecond)))
			if _, err := conn.Write(chunk); errors.Is(err, os.ErrDeadlineExceeded) {
				break
			} else if err != nil || held > 64<<20 { // a window, and the kernel's buffers
				t.Fatalf("the tunnel took %d MiB that nobody read; error: %v", held>>20, err)
			}
		}
	}
	driver, agent = r.connect(t)
	exchange(t, driver, agent, 1<<20)
}

func TestCloseComesAfterTheLastBytes(t *testing.T) {
	r := newRig(t, "60")
	for _, driverCloses := range []bool{true, false} {
		reader, writer := r.connect(t)
		if driverCloses {
			reader, writer = writer, reader
		}
		_, err := io.WriteString(writer, "goodbye")
		must(t, errors.Join(err, writer.Close()))
		if got, err := io.ReadAll(reader); string(got) != "goodbye" || err != nil {
			t.Errorf("driver closes: %v: read %q, %v", driverCloses, got, err)
		}
	}
}

func TestTunnelLeadsToItsAgentsOnly(t *testing.T) {
	r := newRig(t, "60")
	_, err := r.tunnel.dial(t.Context(), 0, r.Listener.Addr().(*net.TCPAddr).Port)
	wantError(t, err, "no agent of this job listens on port", "")
	_, err = r.tunnel.dial(t.Context(), 1, r.port)
	wantError(t, err, "no agent of this job listens on port", "")
	r.agent.Close()
	_, err = r.tunnel.dial(t.Context(), 0, r.port)
	wantError(t, err, "Connect call failed", "")
}

func TestRelayHangsUpWhenTheHeartbeatLapses(t *testing.T) {
	r := newRig(t, "4")
	driver, agent := r.connect(t)
	time.Sleep(5 * time.Second)
	exchange(t, driver, agent, 1) // Idle is not dead.
	r.tunnel.close()
	if _, err := agent.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the agent read %v, want the end of its connection", err)
	}
}

func TestStreamsTellThatTheJobWasStopped(t *testing.T) {
	r := newRig(t, "60")
	driver, _ := r.connect(t)
	r.with(func() { r.job.Status = "STOPPED" })
	_, err := driver.Read(make([]byte, 1))
	wantError(t, err, r.tunnel.link.job.id+" was stopped", "")
}

func TestSweepLeasesTheUploadsThatWereNotTaken(t *testing.T) {
	f := newFake(t)
	d, err := connect(t.Context(), f.URL, "")
	must(t, err)
	l := newLink(&job{dashboard: d, id: "job"})
	l.uploads = 100
	for _, name := range []string{"job-98.zip", "job-99.zip"} {
		must(t, os.WriteFile(filepath.Join(f.directory, name), nil, 0o600))
	}
	must(t, l.sweep(t.Context()))
	f.with(func() {
		if want := []string{"job-100.zip", "job-99.zip", "job-98.zip", "job-97.zip"}; !slices.Equal(f.leased, want) {
			t.Errorf("it asked for %q, want %q", f.leased, want)
		}
	})
}

func FuzzParsePage(f *testing.F) {
	f.Add(frame{kind: kindTurn}.appendTo(frame{kindData, 7, []byte("payload")}.appendTo(nil)))
	f.Add([]byte("Traceback (most recent call last):"))
	f.Fuzz(func(t *testing.T, page []byte) {
		frames, complete := parsePage(page)
		var again []byte
		for _, f := range frames {
			again = f.appendTo(again)
		}
		if complete && !bytes.HasPrefix(page, append(again, kindTurn)) {
			t.Errorf("read %q as %+v", page, frames)
		}
		if _, complete := parsePage(again); complete {
			t.Errorf("%q is complete without a turn", again)
		}
	})
}
