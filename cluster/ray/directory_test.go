package ray

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func plant(t *testing.T, root string, files map[string]string) {
	t.Helper()
	for name, text := range files {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(root, name)), 0o777))
		must(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o666))
	}
}

func listed(t *testing.T, directory string) (files []string) {
	t.Helper()
	entries, err := listDirectory(directory)
	must(t, err)
	for _, e := range entries {
		if !e.IsDir() {
			files = append(files, e.path)
		}
	}
	return slices.Sorted(slices.Values(files))
}

func TestTheDirectoryHoldsWhatGitWould(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	rng := rand.New(rand.NewPCG(5, 5))
	patterns := []string{"*.pt", "!keep.pt", "data", "data/", "/data", "!data", "**/data/x.py", "sub/*.py", "x.p?", "[k-x]*.py", "# x.py", "x.py ", "data/**", "app/x.py"}
	for range 25 {
		root, files := t.TempDir(), map[string]string{}
		for _, dir := range []string{"", "app/", "app/sub/", "app/sub/data/", "app/sub/deep/"} {
			for _, name := range []string{"x.py", "keep.pt", "big.pt"} {
				files[dir+name] = ""
			}
			files[dir+".gitignore"] = []string{"", "\uFEFF"}[rng.IntN(2)]
			for range rng.IntN(3) {
				files[dir+".gitignore"] += patterns[rng.IntN(len(patterns))] + []string{"\n", "\r\n"}[rng.IntN(2)]
			}
		}
		plant(t, root, files)
		must(t, exec.Command("git", "init", "--quiet", root).Run())
		directory := filepath.Join(root, []string{".", "app", "app/sub"}[rng.IntN(3)])
		out, err := exec.Command("git", "-C", directory, "ls-files", "--others", "--exclude-standard").Output()
		must(t, err)
		if got, want := listed(t, directory), slices.Sorted(strings.FieldsSeq(string(out))); !slices.Equal(got, want) {
			t.Fatalf("in %s of %q:\ngot  %q\nwant %q", directory, files, got, want)
		}
	}
}

func TestTheDirectoryFollowsLinksAndLeavesOutEnvironments(t *testing.T) {
	root := t.TempDir()
	plant(t, root, map[string]string{
		".git/HEAD": "", ".gitignore": "scratch\n*.py", "lib/util.py": "",
		"scratch/.gitignore": "*.log", "scratch/a.py": "", "scratch/a.log": "", "scratch/env/pyvenv.cfg": "", "scratch/__pycache__/a.pyc": "",
	})
	for name, target := range map[string]string{"lib": "../lib", "loop": ".", "nowhere": "missing"} {
		must(t, os.Symlink(target, filepath.Join(root, "scratch", name)))
	}
	if got := listed(t, filepath.Join(root, "scratch")); !slices.Equal(got, []string{".gitignore", "a.py", "lib/util.py"}) {
		t.Errorf("got %q", got)
	}
}

func TestTooLargeAFolderNamesTheCulprit(t *testing.T) {
	root := t.TempDir()
	plant(t, root, map[string]string{"a.py": "pass", "runs/1/model.pt": ""})
	must(t, os.Truncate(filepath.Join(root, "runs/1/model.pt"), maxDirectoryBytes))
	if _, err := newSnapshot(root, nil); err == nil || !strings.HasSuffix(err.Error(), "100 MiB that can be shipped to Ray, starting with runs") {
		t.Errorf("got %v", err)
	}
}
