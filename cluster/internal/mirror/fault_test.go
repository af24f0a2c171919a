package mirror

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// large is more than the buffers of a route hold, so a fault midway finds every node writing.
const large = 24 << 20

// TestMain also serves as a node in a process of its own, until its input closes.
func TestMain(m *testing.M) {
	disk := os.Getenv("MIRROR_TEST_DISK")
	if disk == "" {
		os.Exit(m.Run())
	}
	var limit syscall.Rlimit
	if _, err := fmt.Sscan(os.Getenv("MIRROR_TEST_ROOM"), &limit.Cur); err == nil {
		limit.Max = limit.Cur
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit); err != nil {
			panic(err)
		}
	}
	fmt.Println(newServer(disk).URL)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// addProcess adds a node that can be killed.
func (r *rig) addProcess(t *testing.T, env ...string) *os.Process {
	disk := filepath.Join(tempDir(t), mount)
	must(t, os.Mkdir(disk, 0o755))
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(append(os.Environ(), env...), "MIRROR_TEST_DISK="+disk)
	_, err := cmd.StdinPipe()
	must(t, err)
	output, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	var url string
	_, err = fmt.Fscan(output, &url)
	must(t, err)
	r.add(url, disk)
	return cmd.Process
}

func TestKilledNodeStopsNoOther(t *testing.T) {
	for victim := range 3 {
		t.Run(fmt.Sprint("node", victim), func(t *testing.T) {
			r := newRig(t)
			processes := []*os.Process{r.addProcess(t), r.addProcess(t), r.addProcess(t)}
			write(t, r.src, large, 0)
			write(t, r.dst(victim), 10, 1)
			old := describe(t, r.dst(victim))

			report, err := r.send(t, func() { _ = processes[victim].Kill() })
			wantError(t, err, fmt.Sprintf("node%d: lost while copying", victim), "copy again")
			for i, o := range report.Nodes {
				if i != victim {
					must(t, o.Err)
					r.wantCopies(t, i)
				}
			}
			wantTree(t, r.dst(victim), old)
			if hasNamelessFiles(t, r.disks[victim]) {
				wantNames(t, r.disks[victim], "copy")
			}
		})
	}
}

func hasNamelessFiles(t *testing.T, path string) bool {
	directory, err := os.Open(path)
	must(t, err)
	defer directory.Close()
	file, _, err := createNameless(directory)
	return err == nil && file.Close() == nil
}

func TestFullNodeStopsNoOther(t *testing.T) {
	r := newRig(t)
	r.addProcess(t, "MIRROR_TEST_ROOM=100000")
	r.addProcess(t)
	write(t, r.src, large, 0)
	_, err := r.send(t, nil)
	wantError(t, err, "node0: "+r.dst(0)+": file too large", "make room")
	wantNames(t, r.disks[0])
	r.wantCopies(t, 1)

	r.targets = r.targets[:1]
	report, err := r.send(t, nil)
	wantError(t, err, "node0: "+r.dst(0)+": file too large", "make room")
	if report.Sent > large/2 {
		t.Errorf("sent %d bytes when no node could take them", report.Sent)
	}
}

// The nodes are twins at first, and then the one that was to write for both fails.
func TestTwinTakesOver(t *testing.T) {
	r := newRig(t)
	r.addProcess(t, "MIRROR_TEST_ROOM=100000")
	twin := newServer(r.disks[0])
	defer twin.Close()
	r.add(twin.URL, r.disks[0])
	write(t, r.src, 1<<20, 0)
	report, err := r.send(t, nil)
	wantError(t, err, "node0: ", "make room")
	must(t, report.Nodes[1].Err)
	r.wantCopies(t, 1)
}

func TestChangingSourceIsAnError(t *testing.T) {
	for name, change := range map[string]func(*os.File) error{
		"shrinks":        func(f *os.File) error { return f.Truncate(10) },
		"grows":          func(f *os.File) error { return f.Truncate(2 * large) },
		"is overwritten": func(f *os.File) error { _, err := f.WriteString("new"); return err },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "a", "b")
			write(t, r.src, large, 0)
			file, err := os.OpenFile(r.src, os.O_WRONLY, 0)
			must(t, err)
			defer file.Close()
			_, err = r.send(t, func() { must(t, change(file)) })
			wantError(t, err, r.src+" changed while it was being copied", "copy again")
			for i := range r.disks {
				if _, err := os.Lstat(r.dst(i)); err == nil {
					t.Errorf("node%d published the file", i)
				}
			}
		})
	}
}

func TestCancel(t *testing.T) {
	r := newRig(t, "a", "b")
	write(t, r.src, large, 0)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := Send(ctx, &http.Client{Transport: r}, r.targets, Copy{
		Src: r.src, Dst: mount + "/copy", Progress: func(string, int64, int64) { cancel() },
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
}

// flipper is a link that corrupts one byte of a long request.
type flipper struct {
	io.ReadCloser
	until int
}

func (f *flipper) Read(p []byte) (int, error) {
	n, err := f.ReadCloser.Read(p)
	if 0 <= f.until && f.until < n {
		p[f.until]++
	}
	f.until -= n
	return n, err
}

func (f flipper) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Body = &flipper{request.Body, f.until}
	return transport.RoundTrip(request)
}

func TestCorruptionIsCaughtOnEveryNode(t *testing.T) {
	r := newRig(t, "a", "b")
	write(t, r.src, 1<<20, 0)
	client := &http.Client{Transport: flipper{until: 500_000}}
	report, _ := Send(t.Context(), client, r.targets, Copy{Src: r.src, Dst: mount + "/copy"})
	for i, o := range report.Nodes {
		wantError(t, o.Err, r.dst(i)+": what arrived does not have the source's checksum", "copy again")
		wantNames(t, r.disks[i])
	}
}

func TestHiddenDrafts(t *testing.T) {
	r := newRig(t, "a")
	write(t, r.src, 10, 0)
	directory, err := os.Open(r.disks[0])
	must(t, err)
	defer directory.Close()
	start := func(dst string) *draft {
		d, err := newHiddenDraft(directory, newHider(dst, "another copy").name())
		must(t, err)
		t.Cleanup(d.discard)
		return d
	}

	start(r.dst(0)).discard()
	wantNames(t, r.disks[0])

	start(r.dst(0)) // A killed copy leaves this.
	neighbour := start(r.disks[0] + "/neighbour")
	_, err = r.send(t, nil)
	must(t, err)
	wantNames(t, r.disks[0], neighbour.hidden, "copy")

	src, err := scan(r.src)
	must(t, err)
	_, err = src.read(t.Context(), 0, neighbour)
	must(t, err)
	must(t, neighbour.publish("neighbour", src.manifest[0]))
	wantNames(t, r.disks[0], "copy", "neighbour")
	wantTree(t, r.disks[0]+"/neighbour", describe(t, r.src))
}
