package ray

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/git-pkgs/gitignore"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	maxFolderBytes = 100 << 20 // which is the dashboard's limit for an upload
	maxFolderFiles = 50_000

	folderHint = "add data and checkpoints to .gitignore, and send them with 'lockstep cp' or keep them on shared storage"
)

// An entry is a file or folder to ship, by its path in the working folder.
type entry struct {
	path string
	fs.FileInfo
}

// Files lists the paths that are shipped of the engine's Folder, or says why it cannot be.
func (e *Engine) Files() ([]string, error) {
	entries, err := listFolder(e.Folder)
	paths := []string{"."}
	for _, entry := range entries {
		paths = append(paths, entry.path)
	}
	return paths, err
}

// A lister walks a folder as git does, but follows links, which Ray would not unpack.
type lister struct {
	folder  string
	prefix  string // the folder's path in its repository
	ignored *gitignore.Matcher

	entries []entry
	bytes   int64
}

// listFolder lists what git would not ignore, without Python's caches and environments.
func listFolder(folder string) ([]entry, error) {
	folder, err := filepath.Abs(folder)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(folder)
	if err != nil {
		return nil, err
	}
	l := &lister{folder: folder}
	l.readRules()
	err = l.walk(".", []fs.FileInfo{info})
	return l.entries, err
}

// readRules reads those of the repository that holds the folder, down to the folder's parent.
// If they ignore the folder itself, it is no part of that repository.
func (l *lister) readRules() {
	for root := l.folder; root != filepath.Dir(root); root = filepath.Dir(root) {
		if !exists(root, ".git") {
			continue
		}
		l.ignored = gitignore.New(root)
		l.prefix, _ = filepath.Rel(root, l.folder)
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
	l.ignored, l.prefix = gitignore.New(l.folder), "."
}

func (l *lister) walk(dir string, ancestors []fs.FileInfo) error {
	if scope := path.Join(l.prefix, dir); scope != "." {
		l.ignored.AddFromFile(filepath.Join(l.folder, dir, ".gitignore"), scope)
	}
	children, err := os.ReadDir(filepath.Join(l.folder, dir))
	if err != nil {
		return unreadable(err)
	}
	for _, child := range children {
		name := path.Join(dir, child.Name())
		info, err := os.Stat(filepath.Join(l.folder, name))
		if err != nil || !l.wants(name, info) || slices.ContainsFunc(ancestors, func(a fs.FileInfo) bool { return os.SameFile(a, info) }) {
			continue // a link that leads nowhere, or in a circle, has nothing more to ship
		}
		if l.entries = append(l.entries, entry{name, info}); !info.IsDir() {
			l.bytes += info.Size()
		}
		if l.bytes > maxFolderBytes || len(l.entries) > maxFolderFiles {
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
	full := filepath.Join(l.folder, name)
	switch {
	case info.Name() == ".git" || l.ignored.MatchPath(path.Join(l.prefix, name), info.IsDir()):
		return false
	case info.IsDir():
		return info.Name() != "__pycache__" && !exists(full, "pyvenv.cfg") && !exists(full, "conda-meta")
	}
	return info.Mode().IsRegular()
}

// tooLarge names the child of the folder that has added the most.
func (l *lister) tooLarge() error {
	limit, weight := "100 MiB", func(e entry) int64 { return e.Size() }
	if l.bytes <= maxFolderBytes {
		limit, weight = "50,000 files", func(entry) int64 { return 1 }
	}
	weights, heaviest := map[string]int64{}, ""
	for _, e := range l.entries {
		top, _, _ := strings.Cut(e.path, "/")
		if weights[top] += weight(e); weights[top] > weights[heaviest] {
			heaviest = top
		}
	}
	return hint.With(fmt.Errorf("%s: the working folder has more than the %s that can be shipped to Ray, starting with %s",
		l.folder, limit, heaviest), folderHint)
}

func unreadable(err error) error {
	return hint.With(fmt.Errorf("packing the working folder: %w", err), "make it readable, or add it to .gitignore")
}

func exists(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}
