package mirror

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A hider makes the hidden names under which files and links wait to be renamed into place.
// A name says which destination and which copy it belongs to, so that a copy can clear what
// a killed one left, and leave alone its twins and any copy to a neighbouring path.
type hider struct{ destination, copy string }

func newHider(dst, copyID string) hider {
	tag := func(s string) string { return fmt.Sprintf("%.6x-", sha256.Sum256([]byte(s))) }
	destination := ".lockstep-" + tag(dst)
	return hider{destination, destination + tag(copyID)}
}

func (h hider) name() string { return h.copy + rand.Text() }

func (h hider) isStale(name string) bool {
	return strings.HasPrefix(name, h.destination) && !strings.HasPrefix(name, h.copy)
}

// A draft is a file being written. It has no name if the file system allows that, and
// otherwise a hidden one. Its methods work inside an open directory and follow no link.
type draft struct {
	*os.File
	directory *os.File
	hidden    string
	nameless  string // a path that leads to the file, if it has no name
}

func newDraft(directory *os.File, hidden string) (*draft, error) {
	file, path, err := createNameless(directory)
	if err != nil {
		return newHiddenDraft(directory, hidden)
	}
	return &draft{file, directory, hidden, path}, nil
}

func newHiddenDraft(directory *os.File, hidden string) (*draft, error) {
	fd, err := unix.Openat(int(directory.Fd()), hidden, unix.O_CREAT|unix.O_EXCL|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, err
	}
	return &draft{File: os.NewFile(uintptr(fd), hidden), directory: directory, hidden: hidden}, nil
}

// publish gives the draft its mode and time and then, in one step, its name.
func (d *draft) publish(name string, e entry) error {
	if err := d.Chmod(keptMode(e.Mode)); err != nil {
		return err
	}
	directory := int(d.directory.Fd())
	if d.nameless != "" {
		if err := unix.UtimesNano(d.nameless, e.times()); err != nil {
			return err
		}
		link := func(name string) error {
			return unix.Linkat(unix.AT_FDCWD, d.nameless, directory, name, unix.AT_SYMLINK_FOLLOW)
		}
		if err := link(name); !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := link(d.hidden); err != nil { // Only a rename can replace a file.
			return err
		}
		d.nameless = ""
	}
	if err := d.Close(); err != nil { // NFS reports a full disk as late as this.
		return err
	}
	return reveal(d.directory, d.hidden, name, e)
}

// discard releases the draft, and removes it unless it was published.
func (d *draft) discard() {
	_ = d.Close()
	if d.nameless == "" {
		_ = unix.Unlinkat(int(d.directory.Fd()), d.hidden, 0)
	}
}

// publishLink makes name a symbolic link in one step.
func publishLink(directory *os.File, hidden, name string, e entry) error {
	if err := unix.Symlinkat(e.Link, int(directory.Fd()), hidden); err != nil {
		return err
	}
	err := reveal(directory, hidden, name, e)
	if err != nil {
		_ = unix.Unlinkat(int(directory.Fd()), hidden, 0)
	}
	return err
}

func reveal(directory *os.File, hidden, name string, e entry) error {
	fd := int(directory.Fd())
	if err := unix.UtimesNanoAt(fd, hidden, e.times(), unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	return unix.Renameat(fd, hidden, fd, name)
}

// times returns the access and modification times of a new copy of e.
func (e entry) times() []unix.Timespec {
	return []unix.Timespec{unix.NsecToTimespec(time.Now().UnixNano()), unix.NsecToTimespec(e.ModTime)}
}
