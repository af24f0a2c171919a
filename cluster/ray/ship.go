package ray

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"embed"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"

	"github.com/klauspost/compress/zip"

	"github.com/lockstep/lockstep/internal/hint"
)

//go:embed lockstep_shim/*.py
var shim embed.FS

const (
	packages   = "/api/packages/gcs/"
	binaryHint = "name a build for the nodes with --binary (in Go, ray.Engine.Binary), " +
		"made with CGO_ENABLED=0 GOOS=linux and their GOARCH"
)

// ship makes sure that the cluster has a package of the binary and the shim, and returns its
// URI. The package is named for its content, so it is uploaded once.
func (d *dashboard) ship(ctx context.Context, path string) (uri string, err error) {
	binary, err := openBinary(path)
	if err != nil {
		return "", hint.With(err, binaryHint)
	}
	defer binary.Close()

	hash := sha256.New()
	if err := writePackage(hash, binary, zip.Store); err != nil {
		return "", err
	}
	name := fmt.Sprintf("_ray_pkg_%.16x.zip", hash.Sum(nil))

	// Asking for a package also keeps Ray from collecting it before the job has started.
	err = d.call(ctx, http.MethodGet, packages+name, nil, nil)
	if status(err) == http.StatusNotFound {
		var archive bytes.Buffer
		if err := writePackage(&archive, binary, zip.Deflate); err != nil {
			return "", err
		}
		err = d.call(ctx, http.MethodPut, packages+name, archive.Bytes(), nil)
	}
	if status(err) == http.StatusRequestEntityTooLarge {
		return "", hint.With(err, "Ray takes 100 MiB at most, and a proxy may take less; "+
			"name a build made with -ldflags='-s -w' with --binary")
	}
	return "gcs://" + name, err
}

// openBinary opens a Linux program, by default this one. Whether it suits a node's processor
// is for that node to say: the dashboard does not tell.
func openBinary(path string) (binary *os.File, err error) {
	if path == "" {
		if path, err = os.Executable(); err != nil {
			return nil, err
		}
	}
	if binary, err = os.Open(path); err != nil {
		return nil, err
	}
	header, err := elf.NewFile(binary)
	if err != nil || header.OSABI != elf.ELFOSABI_NONE && header.OSABI != elf.ELFOSABI_LINUX {
		binary.Close()
		return nil, fmt.Errorf("%s is not a Linux program, so Ray's nodes cannot run it", path)
	}
	return binary, nil
}

// writePackage writes a zip archive whose bytes depend on the content of its files alone.
func writePackage(w io.Writer, binary io.ReadSeeker, method uint16) error {
	if _, err := binary.Seek(0, io.SeekStart); err != nil {
		return err
	}
	archive := zip.NewWriter(w)
	add := func(name string, mode fs.FileMode, content io.Reader) error {
		header := &zip.FileHeader{Name: name, Method: method}
		header.SetMode(mode)
		file, err := archive.CreateHeader(header)
		if err == nil {
			_, err = io.Copy(file, content)
		}
		return err
	}
	if err := add("lockstep", 0o755, binary); err != nil {
		return err
	}
	sources, _ := fs.Glob(shim, "*/*.py")
	for _, name := range sources {
		source, _ := shim.ReadFile(name)
		if err := add(name, 0o644, bytes.NewReader(source)); err != nil {
			return err
		}
	}
	return archive.Close()
}
