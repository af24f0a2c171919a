// Package planfile encodes plans in versioned formats and saves them atomically.
package planfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/internal/hint"
)

// CheckPath reports a path that a plan must not replace: one of its own inputs, or anything
// but a regular file.
func CheckPath(path string, inputs []string) error {
	target, err := os.Stat(path)
	if err != nil {
		return nil //nolint:nilerr // nothing to replace; Save reports a path that it cannot write
	}
	if !target.Mode().IsRegular() {
		return hint.With(fmt.Errorf("%s: not a regular file", path), "give -o the name of a file, such as plan.safetensors")
	}
	for _, input := range inputs {
		if source, err := os.Stat(input); err == nil && os.SameFile(source, target) {
			return hint.With(fmt.Errorf("%s: the plan would replace its own input", path), "give -o another name")
		}
	}
	return nil
}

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
		"give -o a path in a folder that exists, is writable and has space")
}
