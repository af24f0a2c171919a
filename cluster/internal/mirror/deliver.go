package mirror

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

var (
	errCorrupt = hint.With(errors.New("what arrived does not have the source's checksum"),
		"copy again; if it recurs, suspect the memory of a machine on the way")
	errDisturbed = hint.With(errors.New("changed by something else during the copy"), "copy again")
)

// deliver makes the destination match the manifest. The body is a tar archive, in which each
// member is named by its position in the manifest and holds a file followed by its checksum.
func (v *visit) deliver(ctx context.Context) (answer, error) {
	d, err := openDestination(v.dst, v.manifest[0], newHider(v.dst, v.copyID))
	if err != nil {
		return answer{}, fileError(v.dst, err)
	}
	defer d.root.Close()

	archive := tar.NewReader(v.body)
	for i, e := range v.manifest {
		switch {
		case e.Mode.IsDir():
			err = d.makeDirectory(e)
		case e.isLink():
			err = d.makeLink(e)
		case v.files.has(i):
			if err = skipTo(archive, memberName(i)); err == nil {
				err = d.writeFile(ctx, e, archive)
			}
		default:
			err = d.restore(e)
		}
		if err != nil {
			return answer{}, fileError(v.path(e), err)
		}
	}
	// Directories come last, and from the inside out: writing in one changes its time, and its
	// mode may forbid writing.
	for _, e := range slices.Backward(v.manifest) {
		if e.Mode.IsDir() {
			if err := d.restore(e); err != nil {
				return answer{}, fileError(v.path(e), err)
			}
		}
	}
	found, err := v.look()
	if err != nil {
		return answer{}, err
	}
	return answer{Stamp: v.manifest.stamp(v.dst, found)}, nil
}

func memberName(i int) string { return strconv.Itoa(i) }

// skipTo passes over the members that only other nodes need.
func skipTo(archive *tar.Reader, name string) error {
	for {
		if header, err := archive.Next(); err != nil || header.Name == name {
			return err
		}
	}
}

// A destination is where a node writes. Every write goes through its root, which no name or
// link can leave.
type destination struct {
	root  *os.Root // the directory that is copied, or the one that holds the file
	top   string   // the name of the top entry in the root
	hider hider
}

func openDestination(dst string, first entry, h hider) (*destination, error) {
	if err := os.MkdirAll(filepath.Dir(dst), 0o777); err != nil {
		return nil, err
	}
	if !first.Mode.IsDir() {
		parent, err := os.OpenRoot(filepath.Dir(dst))
		if err != nil {
			return nil, err
		}
		d := &destination{parent, filepath.Base(dst), h}
		d.sweep(".")
		return d, nil
	}
	if err := os.Mkdir(dst, first.Mode.Perm()|0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	if info, err := os.Lstat(dst); err != nil || !info.IsDir() {
		return nil, errDisturbed
	}
	root, err := os.OpenRoot(dst)
	return &destination{root, top, h}, err
}

func (d *destination) name(e entry) string { return filepath.Join(d.top, e.Path) }

// makeDirectory leaves a directory that can be written, whatever its final mode.
func (d *destination) makeDirectory(e entry) error {
	name := d.name(e)
	if info, err := d.root.Lstat(name); err == nil && info.Mode().Type() == fs.ModeSymlink {
		_ = d.root.Remove(name) // A twin may be first. Any other failure shows below.
	}
	if err := d.root.Mkdir(name, e.Mode.Perm()|0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := d.root.Lstat(name)
	switch {
	case err != nil:
		return err
	case !info.IsDir():
		return syscall.ENOTDIR
	case info.Mode()&0o700 != 0o700:
		_ = d.root.Chmod(name, info.Mode()|0o700) // If this matters, a write will say so.
	}
	d.sweep(name)
	return nil
}

// sweep removes the drafts that a killed copy left in a directory, as far as it can.
func (d *destination) sweep(name string) {
	directory, err := d.root.Open(name)
	if err != nil {
		return
	}
	defer directory.Close()
	for err == nil {
		var names []string
		names, err = directory.Readdirnames(1024)
		for _, found := range names {
			if d.hider.isStale(found) {
				_ = d.root.Remove(filepath.Join(name, found))
			}
		}
	}
}

func (d *destination) makeLink(e entry) error {
	name := d.name(e)
	if link, err := d.root.Readlink(name); err == nil && link == e.Link {
		return nil
	}
	directory, err := d.root.Open(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer directory.Close()
	return publishLink(directory, d.hider.name(), filepath.Base(name), e)
}

// writeFile reads a file and its checksum from r, and publishes the file if they agree.
func (d *destination) writeFile(ctx context.Context, e entry, r io.Reader) error {
	name := d.name(e)
	directory, err := d.root.Open(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer directory.Close()
	draft, err := newDraft(directory, d.hider.name())
	if err != nil {
		return err
	}
	defer draft.discard()
	if e.Size > blockSize {
		if err := reserve(draft.File, e.Size); err != nil {
			return err
		}
	}

	got, err := pump(ctx, draft, r, e.Size)
	if err != nil {
		return err
	}
	want := make([]byte, checksumSize)
	if _, err := io.ReadFull(r, want); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errCorrupt
	}
	return draft.publish(filepath.Base(name), e)
}

// restore gives a directory or an unchanged file its mode and time. It touches nothing that is
// already right, for that may be the source itself.
func (d *destination) restore(e entry) error {
	name := d.name(e)
	info, err := d.root.Lstat(name)
	if err != nil {
		return err
	}
	if info.Mode().Type() != e.Mode.Type() || e.Mode.IsRegular() && info.Size() != e.Size {
		return errDisturbed
	}
	if mode := keptMode(e.Mode); keptMode(info.Mode()) != mode {
		if err := d.root.Chmod(name, mode); err != nil {
			return err
		}
	}
	if info.ModTime().UnixNano() != e.ModTime {
		return d.root.Chtimes(name, time.Time{}, time.Unix(0, e.ModTime))
	}
	return nil
}
