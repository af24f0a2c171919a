// Package planfile encodes plans in versioned formats and saves them atomically.
package planfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/hint"
)

// Save puts what encode writes at path, whole or not at all. It runs check meanwhile, and
// leaves path as it was unless check passes.
func Save(path string, encode func(io.Writer) error, check func() error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	file, err := renameio.NewPendingFile(path,
		renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return writeError(path, err)
	}
	defer file.Cleanup() //nolint:errcheck // only ever follows a more useful error

	var g errgroup.Group
	g.Go(check)
	g.Go(func() error {
		if err := encode(file); err != nil {
			return writeError(path, err)
		}
		return writeError(path, file.Sync())
	})
	if err := g.Wait(); err != nil {
		return err
	}
	return writeError(path, file.CloseAtomicallyReplace())
}

// writeError names the user's path and not the temporary one.
func writeError(path string, err error) error {
	if err == nil {
		return nil
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	return hint.With(fmt.Errorf("%s: cannot write the plan: %w", path, err),
		"give -o a path in a directory that exists, is writable and has space")
}
