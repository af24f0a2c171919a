package mirror

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/lockstep/lockstep/internal/hint"
)

// readOnly opens a file without hanging if a named pipe has taken its place.
const readOnly = os.O_RDONLY | syscall.O_NONBLOCK

// A source is the file or directory to copy, as it was when it was scanned.
type source struct {
	path       string
	manifest   manifest
	scanned    []state // by position in the manifest
	unfollowed []state // what a node that sees the source finds, since it follows no link
}

// scan lists everything at path. It follows path itself if that is a link, and those that lead out of it.
func scan(path string) (*source, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil, err
	}
	s := &source{path: path}
	return s, s.add(top, nil, false)
}

// add lists an entry and all below it. It may be behind a link that was followed.
func (s *source) add(name string, ancestors []fs.FileInfo, behindLink bool) error {
	path := filepath.Join(s.path, name)
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	var unfollowed state
	if !behindLink {
		unfollowed = stateOf(info)
	}
	if info.Mode().Type() == fs.ModeSymlink && s.leadsOut(name) {
		behindLink = true
		if info, err = os.Stat(path); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(ancestors, func(a fs.FileInfo) bool { return os.SameFile(a, info) }) {
		return hint.With(fmt.Errorf("%s is reached through a link that leads out of the source and back", path), "remove that link")
	}
	e := entry{Path: name, Mode: keptMode(info.Mode()), ModTime: info.ModTime().UnixNano()}
	switch {
	case e.Mode.IsRegular():
		e.Size = info.Size()
	case e.isLink():
		if e.Link, err = os.Readlink(path); err != nil {
			return err
		}
	case !e.Mode.IsDir():
		return hint.With(fmt.Errorf("%s is a %s", path, kind(e.Mode)),
			"only files, directories and symbolic links can be copied; move it away, or copy the rest by name")
	}
	s.manifest, s.scanned = append(s.manifest, e), append(s.scanned, stateOf(info))
	if s.unfollowed = append(s.unfollowed, unfollowed); !info.IsDir() {
		return nil
	}
	children, err := os.ReadDir(path)
	for _, child := range children {
		if err == nil {
			err = s.add(filepath.Join(name, child.Name()), append(ancestors, info), behindLink)
		}
	}
	return err
}

// leadsOut reports whether a link works here, and would not in a copy. The links in a snapshot of
// Hugging Face's cache do.
func (s *source) leadsOut(name string) bool {
	path := filepath.Join(s.path, name)
	target, _ := os.Readlink(path)
	here, err := os.Stat(path)
	if err != nil {
		return false
	}
	inCopy := filepath.Join(filepath.Dir(name), target)
	there, err := os.Stat(filepath.Join(s.path, inCopy))
	return filepath.IsAbs(target) || !filepath.IsLocal(inCopy) || err != nil || !os.SameFile(here, there)
}

// read writes file i to w and returns its checksum, provided that the file is still the one
// that was scanned.
func (s *source) read(ctx context.Context, i int, w io.Writer) ([]byte, error) {
	e := s.manifest[i]
	file, err := os.OpenFile(filepath.Join(s.path, e.Path), readOnly, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	sum, readErr := pump(ctx, w, file, e.Size)
	now, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if stateOf(now) != s.scanned[i] {
		return nil, hint.With(fmt.Errorf("%s changed while it was being copied", file.Name()),
			"wait for whatever writes it to finish, then copy again")
	}
	if readErr != nil {
		return nil, fmt.Errorf("reading %s: %w", file.Name(), readErr)
	}
	return sum, nil
}

// kind names a type of file.
func kind(mode fs.FileMode) string {
	switch mode.Type() {
	case 0:
		return "file"
	case fs.ModeDir:
		return "directory"
	case fs.ModeSymlink:
		return "symbolic link"
	case fs.ModeSocket:
		return "socket"
	case fs.ModeNamedPipe:
		return "named pipe"
	default:
		return "device"
	}
}
