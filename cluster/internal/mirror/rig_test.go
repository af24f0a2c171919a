package mirror

import (
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
)

// mount stands, in a destination, for each test node's own disk.
const mount = "/own-disk"

// fataler is what the helpers need of a test or of a property check.
type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func wantError(t fataler, err error, message, fix string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), message) || !strings.Contains(hint.Of(err), fix) {
		t.Fatalf("got %v (hint %q), want %q (hint %q)", err, hint.Of(err), message, fix)
	}
}

// A rig is a source and some nodes that speak HTTP/2.
type rig struct {
	src      string
	targets  []Target
	disks    []string
	requests atomic.Int64 // made by the source
}

// newRig starts a node on each disk. Nodes that are given the same name share the disk.
func newRig(t testing.TB, disks ...string) *rig {
	base := tempDir(t)
	r := &rig{src: filepath.Join(base, "src")}
	for _, name := range disks {
		disk := filepath.Join(base, name, mount)
		must(t, os.MkdirAll(disk, 0o755))
		server := newServer(disk)
		t.Cleanup(server.Close)
		r.add(server.URL, disk)
	}
	return r
}

func (r *rig) add(url, disk string) {
	r.targets = append(r.targets, Target{fmt.Sprint("node", len(r.targets)), url})
	r.disks = append(r.disks, disk)
}

func newServer(disk string) *httptest.Server {
	handler := Handler(&http.Client{Transport: transport})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		if _, path, ok := strings.Cut(query.Get("dst"), mount); ok {
			query.Set("dst", disk+path)
		}
		r.URL.RawQuery = query.Encode()
		handler.ServeHTTP(w, r)
	}))
	server.Config.Protocols = transport.Protocols
	server.Start()
	return server
}

var transport = func() *http.Transport {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	return &http.Transport{Protocols: &protocols}
}()

func (r *rig) RoundTrip(request *http.Request) (*http.Response, error) {
	r.requests.Add(1)
	return transport.RoundTrip(request)
}

// dst is where node i keeps its copy.
func (r *rig) dst(i int) string { return filepath.Join(r.disks[i], "copy") }

// send copies the source to each node's dst, and calls midway once 8 MiB is on its way.
func (r *rig) send(t testing.TB, midway func()) (*Report, error) {
	return Send(t.Context(), &http.Client{Transport: r}, r.targets, Copy{
		Src: r.src, Dst: mount + "/copy",
		Progress: func(_ string, done, _ int64) {
			if midway != nil && done >= 8<<20 {
				midway()
				midway = nil
			}
		},
	})
}

func (r *rig) wantCopies(t fataler, nodes ...int) {
	t.Helper()
	for _, i := range nodes {
		wantTree(t, r.dst(i), describe(t, r.src))
	}
}

// describe lists all that a copy must keep of the tree at path.
func describe(t fataler, root string) (lines []string) {
	t.Helper()
	must(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		line := fmt.Sprintf("%q %v", strings.TrimPrefix(path, root), info.Mode())
		if link, err := os.Readlink(path); err == nil {
			line += " to " + link
		} else {
			line += fmt.Sprint(" ", info.ModTime().UnixNano())
		}
		if info.Mode().IsRegular() {
			content, err := os.ReadFile(path)
			must(t, err)
			line += fmt.Sprintf(" %.8x", sha256.Sum256(content))
		}
		lines = append(lines, line)
		return nil
	}))
	return lines
}

func wantTree(t fataler, root string, want []string) {
	t.Helper()
	if got := describe(t, root); !slices.Equal(got, want) {
		t.Fatalf("%s holds\n%s\nwant\n%s", root, strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func wantNames(t fataler, directory string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(directory)
	must(t, err)
	var got []string
	for _, e := range entries {
		got = append(got, e.Name())
	}
	if !slices.Equal(got, want) {
		t.Fatalf("%s holds %q, want %q", directory, got, want)
	}
}

// write makes a file, and its directories, with content that depends on the seed alone.
func write(t fataler, path string, size int, seed byte) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	content := make([]byte, size)
	_, err := io.ReadFull(rand.NewChaCha8([32]byte{seed}), content)
	must(t, err)
	must(t, os.WriteFile(path, content, 0o644))
}

// tempDir is a temporary directory that may come to hold read-only ones.
func tempDir(t testing.TB) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	t.Cleanup(func() { unlock(dir) })
	return dir
}

func unlock(root string) {
	_ = filepath.WalkDir(root, func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.IsDir() {
			return os.Chmod(path, 0o755)
		}
		return err
	})
}
