package ray

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/git-pkgs/gitignore"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

const (
	maxDirectoryBytes = 100 << 20 // which is the dashboard's limit for an upload
	maxDirectoryFiles = 50_000

	directoryHint = "add data and checkpoints to .gitignore, and send them with 'lockstep cp' or keep them on shared storage"
)

// An entry is a file or directory to ship, by its path in the working directory.
type entry struct {
	path string
	fs.FileInfo
}

// Files lists the paths that are shipped of the engine's Folder, or says why it cannot be.
func (e *Engine) Files() ([]string, error) {
	entries, err := listDirectory(e.Folder)
	paths := []string{"."}
	for _, entry := range entries {
		paths = append(paths, entry.path)
	}
	return paths, err
}

// Written lists the files in a node's copy of the Folder that were not shipped as they are.
func (e *Engine) Written(ctx context.Context, w *cluster.Worker) ([]string, error) {
	if e.Folder == "" {
		return nil, nil
	}
	var list strings.Builder
	const script = `find "$(pwd)" ! -type d ! -path '*/__pycache__/*' -newer ../stamp -print0`
	err := w.Run(ctx, cluster.Command{Args: []string{"sh", "-c", script}, Stdout: &list})
	return slices.Sorted(strings.FieldsFuncSeq(list.String(), func(r rune) bool { return r == 0 })), err
}

// A lister walks a directory as git does, but follows links, which Ray would not unpack.
type lister struct {
	directory string
	prefix    string // the directory's path in its repository
	ignored   *gitignore.Matcher

	entries []entry
	bytes   int64
}

// listDirectory lists what git would not ignore, without Python's caches and environments.
func listDirectory(directory string) ([]entry, error) {
	directory, err := filepath.Abs(directory)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(directory)
	if err != nil {
		return nil, err
	}
	l := &lister{directory: directory}
	l.readRules()
	err = l.walk(".", []fs.FileInfo{info})
	return l.entries, err
}

// readRules reads those of the repository that holds the directory, down to the directory's parent.
// If they ignore the directory itself, it is no part of that repository.
func (l *lister) readRules() {
	for root := l.directory; root != filepath.Dir(root); root = filepath.Dir(root) {
		if !exists(root, ".git") {
			continue
		}
		l.ignored = gitignore.New(root)
		l.prefix, _ = filepath.Rel(root, l.directory)
		for i, char := range l.prefix {
			if char == '/' {
				l.ignored.AddFromFile(filepath.Join(root, l.prefix[:i], ".gitignore"), l.prefix[:i])
			}
		}
		if l.prefix == "." || !l.ignored.MatchPath(l.prefix, true) {
			return
		}
		break
	}
	l.ignored, l.prefix = gitignore.New(l.directory), "."
}

func (l *lister) walk(dir string, ancestors []fs.FileInfo) error {
	if scope := path.Join(l.prefix, dir); scope != "." {
		l.ignored.AddFromFile(filepath.Join(l.directory, dir, ".gitignore"), scope)
	}
	children, err := os.ReadDir(filepath.Join(l.directory, dir))
	if err != nil {
		return unreadable(err)
	}
	for _, child := range children {
		name := path.Join(dir, child.Name())
		info, err := os.Stat(filepath.Join(l.directory, name))
		if err != nil || !l.wants(name, info) || slices.ContainsFunc(ancestors, func(a fs.FileInfo) bool { return os.SameFile(a, info) }) {
			continue // a link that leads nowhere, or in a circle, has nothing more to ship
		}
		if l.entries = append(l.entries, entry{name, info}); !info.IsDir() {
			l.bytes += info.Size()
		}
		if l.bytes > maxDirectoryBytes || len(l.entries) > maxDirectoryFiles {
			return l.tooLarge()
		}
		if info.IsDir() {
			if err := l.walk(name, append(ancestors, info)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *lister) wants(name string, info fs.FileInfo) bool {
	full := filepath.Join(l.directory, name)
	switch {
	case info.Name() == ".git" || l.ignored.MatchPath(path.Join(l.prefix, name), info.IsDir()):
		return false
	case info.IsDir():
		return info.Name() != "__pycache__" && !exists(full, "pyvenv.cfg") && !exists(full, "conda-meta")
	}
	return info.Mode().IsRegular()
}

// tooLarge names the child of the directory that has added the most.
func (l *lister) tooLarge() error {
	limit, weight := "100 MiB", func(e entry) int64 { return e.Size() }
	if l.bytes <= maxDirectoryBytes {
		limit, weight = "50,000 files", func(entry) int64 { return 1 }
	}
	weights, heaviest := map[string]int64{}, ""
	for _, e := range l.entries {
		top, _, _ := strings.Cut(e.path, "/")
		if weights[top] += weight(e); weights[top] > weights[heaviest] {
			heaviest = top
		}
	}
	return hint.With(fmt.Errorf("%s: the working directory has more than the %s that can be shipped to Ray, starting with %s",
		l.directory, limit, heaviest), directoryHint)
}

func unreadable(err error) error {
	return hint.With(fmt.Errorf("packing the working directory: %w", err), "make it readable, or add it to .gitignore")
}

func exists(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}
