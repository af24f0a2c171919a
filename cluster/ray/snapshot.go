package ray

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/klauspost/compress/zip"

	"github.com/lockstep/lockstep/internal/hint"
)

// A snapshot is a package of the working directory. Ray unpacks it on each node that runs one of the
// job's processes. Its name is random, so that no two launches write into the same copy.
type snapshot struct {
	name    string
	archive []byte
}

func (s *snapshot) uri() string { return "gcs://" + s.name + ".zip" }

// newSnapshot packs a directory as "work". Beside it goes "input", for a detached driver.
func newSnapshot(directory string, input []byte) (*snapshot, error) {
	files, err := listDirectory(directory)
	if err != nil {
		return nil, err
	}
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	err = errors.Join(addFile(archive, "input", 0o600, zip.Deflate, bytes.NewReader(input)),
		addFile(archive, "work/", fs.ModeDir|0o755, zip.Store, bytes.NewReader(nil)))
	for _, f := range files {
		if err == nil {
			err = f.addTo(archive, directory)
		}
	}
	if err = errors.Join(err, archive.Close()); err != nil {
		return nil, unreadable(err)
	}
	return &snapshot{"_ray_pkg_lockstep" + strings.ToLower(rand.Text()), packed.Bytes()}, nil
}

// upload makes sure that the cluster has the snapshot, which Ray drops when no job uses it.
func (s *snapshot) upload(ctx context.Context, d *dashboard) error {
	err := d.upload(ctx, s.name+".zip", func() ([]byte, error) { return s.archive, nil })
	if status(err) == http.StatusRequestEntityTooLarge {
		return hint.With(err, directoryHint)
	}
	return err
}

func (e entry) addTo(archive *zip.Writer, directory string) error {
	if e.IsDir() {
		return addFile(archive, "work/"+e.path+"/", fs.ModeDir|0o755, zip.Store, bytes.NewReader(nil))
	}
	file, err := os.Open(filepath.Join(directory, e.path))
	if err != nil {
		return err
	}
	defer file.Close()
	return addFile(archive, "work/"+e.path, e.Mode().Perm(), zip.Deflate, io.LimitReader(file, e.Size()))
}
