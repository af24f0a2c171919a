package mirror

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
)

// top is the path of the first entry of a manifest: the file or directory being copied.
const top = "."

// An entry is a file, a directory or a symbolic link.
type entry struct {
	Path    string // relative to the top
	Mode    fs.FileMode
	ModTime int64  // in nanoseconds since 1970
	Size    int64  // of a file
	Link    string // where a link leads
}

func (e entry) isLink() bool { return e.Mode.Type() == fs.ModeSymlink }

// keptMode is the part of a mode that a copy keeps. A copy has a new owner, so a program
// must not keep the right to run as its owner or group.
func keptMode(mode fs.FileMode) fs.FileMode {
	if mode.IsDir() {
		return mode &^ fs.ModeSetuid
	}
	return mode &^ (fs.ModeSetuid | fs.ModeSetgid)
}

// A manifest lists what is copied, each directory before its contents.
type manifest []entry

// validate checks that the entries form a tree in which only directories have contents, so that
// no path leaves the top or passes through a link.
func (m manifest) validate() error {
	if len(m) == 0 || m[0].Path != top || m[0].isLink() {
		return errors.New("the manifest does not start with a file or directory")
	}
	isDirectory := make(map[string]bool, len(m))
	for i, e := range m {
		_, repeated := isDirectory[e.Path]
		switch {
		case !filepath.IsLocal(e.Path) || e.Path != filepath.Clean(e.Path):
			return fmt.Errorf("%q is not a plain path inside the destination", e.Path)
		case repeated:
			return fmt.Errorf("%q is listed twice", e.Path)
		case i > 0 && !isDirectory[filepath.Dir(e.Path)]:
			return fmt.Errorf("%q is not inside a listed directory", e.Path)
		case e.Size < 0 || !e.Mode.IsRegular() && e.Mode.Type() != fs.ModeDir && !e.isLink():
			return fmt.Errorf("%q is not a file, directory or link", e.Path)
		}
		isDirectory[e.Path] = e.Mode.IsDir()
	}
	return nil
}

// files returns the set of all regular files.
func (m manifest) files() (files set) {
	for i, e := range m {
		if e.Mode.IsRegular() {
			files.add(i)
		}
	}
	return files
}

// measure counts the given files and their bytes.
func (m manifest) measure(files set) (count int, bytes int64) {
	for i, e := range m {
		if files.has(i) {
			count++
			bytes += e.Size
		}
	}
	return count, bytes
}

// A set holds positions in a manifest, a bit each.
type set []byte

func (s set) has(i int) bool { return i/8 < len(s) && s[i/8]&(1<<(i%8)) != 0 }

func (s *set) add(i int) {
	s.grow(i/8 + 1)
	(*s)[i/8] |= 1 << (i % 8)
}

func (s *set) addAll(other set) {
	s.grow(len(other))
	for i, bits := range other {
		(*s)[i] |= bits
	}
}

func (s set) removeAll(other set) {
	for i := range min(len(s), len(other)) {
		s[i] &^= other[i]
	}
}

func (s *set) grow(length int) {
	*s = append(*s, make(set, max(0, length-len(*s)))...)
}
