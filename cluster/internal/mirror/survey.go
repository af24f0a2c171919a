package mirror

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/internal/hint"
)

// survey finds the files that have the right size, and anything that is in the copy's way.
func (v *visit) survey(context.Context) (answer, error) {
	found, err := v.look()
	if err != nil {
		return answer{}, err
	}
	a := answer{Stamp: v.manifest.stamp(v.dst, found)}
	// The stamp sees through a link at the top, which may lead to the source. Nothing else does.
	if info, err := os.Lstat(v.dst); err == nil {
		found[0] = stateOf(info)
	}
	for i, e := range v.manifest {
		if !found[i].exists {
			continue
		}
		if err := v.conflict(e, found[i].mode); err != nil {
			return a, err
		}
		if e.Mode.IsRegular() && found[i].mode.IsRegular() && found[i].size == e.Size {
			a.Matches.add(i)
		}
	}
	return a, nil
}

// look returns what is now at each entry's path. It looks inside real directories only.
func (v *visit) look() ([]state, error) {
	found := make([]state, len(v.manifest))
	directories := map[string]bool{}
	for i, e := range v.manifest {
		stat := os.Lstat
		if e.Path == top {
			stat = os.Stat
		} else if !directories[filepath.Dir(e.Path)] {
			continue
		}
		info, err := stat(v.path(e))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, fileError(v.path(e), err)
		}
		found[i] = stateOf(info)
		if info.IsDir() {
			directories[e.Path] = true
		}
	}
	return found, nil
}

// conflict says why e may not replace something of the given mode, if it may not. Files and
// links replace each other, and a directory replaces a link anywhere but at the top.
func (v *visit) conflict(e entry, there fs.FileMode) error {
	isLink := there.Type() == fs.ModeSymlink
	if there.Type() == e.Mode.Type() || !e.Mode.IsDir() && (there.IsRegular() || isLink) || isLink && e.Path != top {
		return nil
	}
	err := fmt.Errorf("%s is a %s, and the source has a %s", v.path(e), kind(there), kind(e.Mode))
	switch {
	case e.Path == top && there.IsDir():
		return hint.With(err, "the destination names the copy itself; end it with a slash to copy into it")
	case isLink:
		return hint.With(err, "remove the link, or give the directory that it leads to as the destination")
	}
	return hint.With(err, "remove it, or choose another destination")
}

// compare finds which of the visit's files have the checksums that the source goes on to send.
func (v *visit) compare(ctx context.Context) (answer, error) {
	ours, err := v.manifest.checksums(v.files, func(i int) ([]byte, error) {
		return v.checksum(ctx, v.manifest[i]), ctx.Err()
	})
	if err != nil {
		return answer{}, err
	}
	var theirs [][]byte
	if err := gob.NewDecoder(v.body).Decode(&theirs); err != nil {
		return answer{}, fmt.Errorf("reading the checksums: %w", err)
	}
	var a answer
	for i := range min(len(ours), len(theirs)) {
		if ours[i] != nil && bytes.Equal(ours[i], theirs[i]) {
			a.Matches.add(i)
		}
	}
	return a, nil
}

// checksum returns nil for a file that cannot be read, which is then replaced.
func (v *visit) checksum(ctx context.Context, e entry) []byte {
	file, err := os.OpenFile(v.path(e), readOnly, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	sum, _ := pump(ctx, io.Discard, file, e.Size)
	return sum
}

// path is where e belongs on this node. It is for reading and for messages, never for writing.
func (v *visit) path(e entry) string { return filepath.Join(v.dst, e.Path) }
