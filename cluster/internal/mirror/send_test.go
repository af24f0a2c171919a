package mirror

import (
	"flag"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// Whatever the nodes hold of earlier versions of a tree, and whichever share a disk, they
// all end with the tree; and a second copy writes nothing.
func TestNodesConverge(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		must(t, seed.Value.Set("1"))
	}
	r := newRig(t, "a", "b", "a", "c")
	all := r.targets
	rapid.Check(t, func(rt *rapid.T) {
		for _, path := range []string{r.src, r.dst(0), r.dst(1), r.dst(3)} {
			unlock(path)
			must(rt, os.RemoveAll(path))
		}
		for range rapid.IntRange(0, 2).Draw(rt, "earlier versions") {
			change(rt, r.src)
			r.targets = rapid.Permutation(all).Draw(rt, "route")[:2]
			_, err := r.send(t, nil)
			must(rt, err)
		}
		change(rt, r.src)
		r.targets = all
		_, err := r.send(t, nil)
		must(rt, err)
		r.wantCopies(rt, 0, 1, 2, 3)

		again, err := r.send(t, nil)
		must(rt, err)
		if slices.ContainsFunc(again.Nodes, func(o Outcome) bool { return o.Files > 0 }) {
			rt.Fatalf("the second copy wrote: %+v", again.Nodes)
		}
	})
}

// change adds to a tree and alters it. Few names, sizes and times make collisions likely.
func change(t *rapid.T, root string) {
	unlock(root)
	directories := []string{root, root + "/d", root + "/d/e", root + "/empty"}
	for _, directory := range directories {
		must(t, os.MkdirAll(directory, 0o755))
	}
	for range rapid.IntRange(0, 6).Draw(t, "changes") {
		path := filepath.Join(rapid.SampledFrom(directories[:3]).Draw(t, "directory"),
			rapid.SampledFrom([]string{"f", ".g", "é ?%\n"}).Draw(t, "name"))
		must(t, os.RemoveAll(path))
		if link := rapid.SampledFrom([]string{"", "", "", ".", "nowhere"}).Draw(t, "link"); link != "" {
			must(t, os.Symlink(link, path))
			continue
		}
		write(t, path, rapid.SampledFrom([]int{0, 9, blockSize, blockSize + 1}).Draw(t, "size"), rapid.ByteMax(1).Draw(t, "seed"))
		must(t, os.Chmod(path, rapid.SampledFrom([]fs.FileMode{0o644, 0o777, 0o400}).Draw(t, "mode")))
		must(t, os.Chtimes(path, time.Time{}, time.Unix(1e9, rapid.Int64Range(0, 1).Draw(t, "time"))))
	}
	for _, directory := range directories {
		must(t, os.Chmod(directory, rapid.SampledFrom([]fs.FileMode{0o755, 0o500, 0o777 | fs.ModeSticky}).Draw(t, "mode")))
	}
}

func TestSourceSendsWhatIsNeededOnce(t *testing.T) {
	const size = 1 << 20
	r := newRig(t, "a", "b", "c")
	for i := range 8 {
		write(t, fmt.Sprint(r.src, "/", i), size, byte(i))
	}
	check := func(requests, filesSent int64, written ...int) {
		t.Helper()
		report, err := r.send(t, nil)
		must(t, err)
		r.wantCopies(t, 0, 1, 2)
		if got := r.requests.Swap(0); got != requests {
			t.Errorf("made %d requests, want %d", got, requests)
		}
		if extra := report.Sent - filesSent*size; extra < 0 || extra > 16<<10 {
			t.Errorf("sent %d bytes for %d files", report.Sent, filesSent)
		}
		for i, o := range report.Nodes {
			if o.Files != written[i] || o.Bytes != int64(written[i])*size {
				t.Errorf("got %+v, want %d files written", o, written[i])
			}
		}
	}
	check(2, 8, 8, 8, 8) // No node has anything to compare.
	check(3, 0, 0, 0, 0)

	// Only its content betrays the first of these.
	before, err := os.Stat(r.dst(1) + "/3")
	must(t, err)
	write(t, r.dst(1)+"/3", size, 99)
	must(t, os.Chtimes(r.dst(1)+"/3", time.Time{}, before.ModTime()))
	must(t, os.Remove(r.dst(2)+"/3"))
	must(t, os.Remove(r.dst(2)+"/5"))
	must(t, os.Chmod(r.dst(0)+"/1", 0o600))
	check(3, 2, 0, 1, 2)
}

func TestSharedDiskIsWrittenOnce(t *testing.T) {
	r := newRig(t, "shared", "own", "shared", "shared")
	write(t, r.src, 100, 0)
	report, err := r.send(t, nil)
	must(t, err)
	r.wantCopies(t, 0, 1, 2, 3)
	want := []Outcome{
		{Node: "node0", Files: 1, Bytes: 100}, {Node: "node1", Files: 1, Bytes: 100},
		{Node: "node2", Shares: "node0"}, {Node: "node3", Shares: "node0"},
	}
	if !slices.Equal(report.Nodes, want) {
		t.Errorf("got %+v, want %+v", report.Nodes, want)
	}
}

func TestSourceIsLeftAlone(t *testing.T) {
	r := newRig(t, "a", "b")
	write(t, r.src+"/file", 100, 0)
	must(t, os.Symlink("file", r.src+"/link"))
	must(t, os.Symlink(".", r.src+"/self"))
	before := describe(t, r.src)
	for _, name := range []string{"", "/file", "/link", "/self"} {
		report, err := Send(t.Context(), &http.Client{Transport: r}, r.targets, Copy{Src: r.src + name})
		must(t, err)
		wantTree(t, r.src, before)
		if want := []Outcome{{Node: "node0", Shares: "the source"}, {Node: "node1", Shares: "the source"}}; !slices.Equal(report.Nodes, want) {
			t.Errorf("%q: got %+v", name, report.Nodes)
		}
		if got := r.requests.Swap(0); got != 1 {
			t.Errorf("%q: made %d requests, want a survey alone", name, got)
		}
	}
}

// Nodes that cannot tell that they share a disk write the same files at the same time.
func TestUnnoticedTwinsAgree(t *testing.T) {
	r := newRig(t, "a", "a", "a")
	for i := range 40 {
		write(t, fmt.Sprint(r.src, "/", i%5, "/", i), i<<12, byte(i))
		must(t, os.Symlink("nowhere", fmt.Sprint(r.src, "/link", i)))
	}
	src, err := scan(r.src)
	must(t, err)
	s := &sender{client: &http.Client{Transport: r}, source: src, dst: mount + "/copy", holders: map[stamp]string{}}
	nodes := []*node{{Target: r.targets[0]}, {Target: r.targets[1]}, {Target: r.targets[2]}}
	must(t, s.update(t.Context(), slices.Clone(nodes)))
	for _, n := range nodes {
		must(t, n.outcome.Err)
	}
	r.wantCopies(t, 0)
}

func TestLinksOnNodesAreReplacedNotFollowed(t *testing.T) {
	r := newRig(t, "a")
	outside := tempDir(t)
	write(t, outside+"/same", 10, 0)
	write(t, outside+"/other", 10, 1)
	before := describe(t, outside)
	write(t, r.src+"/directory/same", 10, 0)
	write(t, r.src+"/file", 10, 2)
	must(t, os.Mkdir(r.dst(0), 0o755))
	must(t, os.Symlink(outside, r.dst(0)+"/directory"))
	must(t, os.Symlink(outside+"/other", r.dst(0)+"/file"))

	_, err := r.send(t, nil)
	must(t, err)
	r.wantCopies(t, 0)
	wantTree(t, outside, before)

	must(t, os.RemoveAll(r.dst(0)))
	must(t, os.Symlink(outside, r.dst(0)))
	_, err = r.send(t, nil)
	wantError(t, err, "copy is a symbolic link, and the source has a directory", "remove the link")

	must(t, os.Remove(r.dst(0)))
	must(t, os.Symlink(outside+"/other", r.dst(0)))
	r.src += "/file"
	_, err = r.send(t, nil)
	must(t, err)
	r.wantCopies(t, 0)
	wantTree(t, outside, before)
}

func TestRefusals(t *testing.T) {
	r := newRig(t, "a", "b")
	write(t, r.src, 10, 0)
	write(t, r.dst(0)+"/precious", 10, 0)
	_, err := r.send(t, nil)
	wantError(t, err, "node0: "+r.dst(0)+" is a directory, and the source has a file", "end it with a slash")
	wantNames(t, r.dst(0), "precious")
	r.wantCopies(t, 1)

	r.src = tempDir(t)
	must(t, syscall.Mkfifo(r.src+"/pipe", 0o600))
	_, err = r.send(t, nil)
	wantError(t, err, r.src+"/pipe is a named pipe", "only files, directories and symbolic links")
}

func TestProgramsLoseSetuid(t *testing.T) {
	r := newRig(t, "a")
	write(t, r.src, 10, 0)
	must(t, os.Chmod(r.src, 0o755|fs.ModeSetuid))
	_, err := r.send(t, nil)
	must(t, err)
	must(t, os.Chmod(r.src, 0o755))
	r.wantCopies(t, 0)
}

func BenchmarkSend(b *testing.B) {
	for _, shape := range []struct{ files, size int }{{1, 256 << 20}, {5000, 4 << 10}} {
		b.Run(fmt.Sprint(shape.files, " files"), func(b *testing.B) {
			r := newRig(b, "a", "b", "c")
			for i := range shape.files {
				write(b, fmt.Sprint(r.src, "/", i%50, "/", i), shape.size, byte(i))
			}
			b.SetBytes(int64(shape.files * shape.size))
			for b.Loop() {
				_, err := r.send(b, nil)
				must(b, err)
				b.StopTimer()
				for i := range r.disks {
					must(b, os.RemoveAll(r.dst(i)))
				}
				b.StartTimer()
			}
		})
	}
}
