package mirror

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/lockstep/lockstep/internal/hint"
)

// readOnly opens a file without hanging if a named pipe has taken its place.
const readOnly = os.O_RDONLY | syscall.O_NONBLOCK

// A source is the file or directory to copy, as it was when it was scanned.
type source struct {
	path     string
	manifest manifest
	scanned  []state // by position in the manifest
}

// scan lists everything at path. It follows path itself if that is a link, and no other.
func scan(path string) (*source, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return nil, err
	}
	s := &source{path: path}
	return s, filepath.WalkDir(path, s.add)
}

func (s *source) add(path string, found fs.DirEntry, err error) error {
	if err != nil {
		return err
	}
	info, err := found.Info()
	if err != nil {
		return err
	}
	e := entry{Mode: keptMode(info.Mode()), ModTime: info.ModTime().UnixNano()}
	if e.Path, err = filepath.Rel(s.path, path); err != nil {
		return err
	}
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
	return nil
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
