package ray

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"

	"github.com/klauspost/compress/zip"

	"github.com/lockstep/lockstep/cluster/internal/program"
	"github.com/lockstep/lockstep/internal/hint"
)

//go:embed lockstep_shim/*.py
var shim embed.FS

const (
	packages   = "/api/packages/gcs/"
	binaryHint = "name a build for the nodes with {Binary}, " +
		"made with CGO_ENABLED=0 GOOS=linux and their GOARCH"
)

// A runtimeEnv tells Ray what to unpack on a job's nodes, and what variables to set there.
type runtimeEnv struct {
	WorkingDir string            `json:"working_dir"`
	Modules    []string          `json:"py_modules,omitempty"`
	Variables  map[string]string `json:"env_vars,omitempty"`
}

// environment uploads the binary and, unless it is nil, the working directory. The directory goes as
// if it were a module, so that an edit does not send the binary again.
func (d *dashboard) environment(ctx context.Context, binary string, directory *snapshot) (env runtimeEnv, err error) {
	if env.WorkingDir, err = d.ship(ctx, binary); err != nil || directory == nil {
		return env, err
	}
	env.Modules, env.Variables = []string{directory.uri()}, map[string]string{"LOCKSTEP_SNAPSHOT": directory.name}
	return env, directory.upload(ctx, d)
}

// upload sends a package unless the cluster has it. Asking also keeps Ray from collecting it
// before the job has started.
func (d *dashboard) upload(ctx context.Context, name string, content func() ([]byte, error)) error {
	if err := d.call(ctx, http.MethodGet, packages+name, nil, nil); status(err) != http.StatusNotFound {
		return err
	}
	archive, err := content()
	if err != nil {
		return err
	}
	return d.call(ctx, http.MethodPut, packages+name, archive, nil)
}

// ship makes sure that the cluster has a package of the binary and the shim, and returns its
// URI. The package is named for its content, so it is uploaded once.
func (d *dashboard) ship(ctx context.Context, path string) (uri string, err error) {
	// Whether it suits a node's processor is for that node to say: the dashboard does not tell.
	p, err := program.Inspect(path)
	if err != nil {
		return "", hint.With(err, binaryHint)
	}
	binary, err := os.Open(p.Path)
	if err != nil {
		return "", err
	}
	defer binary.Close()

	hash := sha256.New()
	if err := writePackage(hash, binary, zip.Store); err != nil {
		return "", err
	}
	name := fmt.Sprintf("_ray_pkg_%.16x.zip", hash.Sum(nil))

	err = d.upload(ctx, name, func() ([]byte, error) {
		var archive bytes.Buffer
		err := writePackage(&archive, binary, zip.Deflate)
		return archive.Bytes(), err
	})
	if status(err) == http.StatusRequestEntityTooLarge {
		return "", hint.With(err, "Ray takes 100 MiB at most, and a proxy may take less; "+
			"name a build made with -ldflags='-s -w' with {Binary}")
	}
	return "gcs://" + name, err
}

// writePackage writes a zip archive whose bytes depend on the content of its files alone.
func writePackage(w io.Writer, binary io.ReadSeeker, method uint16) error {
	if _, err := binary.Seek(0, io.SeekStart); err != nil {
		return err
	}
	archive := zip.NewWriter(w)
	if err := addFile(archive, "lockstep", 0o755, method, binary); err != nil {
		return err
	}
	sources, _ := fs.Glob(shim, "*/*.py")
	for _, name := range sources {
		source, _ := shim.ReadFile(name)
		if err := addFile(archive, name, 0o644, method, bytes.NewReader(source)); err != nil {
			return err
		}
	}
	return archive.Close()
}

func addFile(archive *zip.Writer, name string, mode fs.FileMode, method uint16, content io.Reader) error {
	header := &zip.FileHeader{Name: name, Method: method}
	header.SetMode(mode)
	file, err := archive.CreateHeader(header)
	if err == nil {
		_, err = io.Copy(file, content)
	}
	return err
}
