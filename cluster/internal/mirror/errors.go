package mirror

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"syscall"

	"github.com/lockstep/lockstep/internal/hint"
)

// fileError reports a node's trouble with the file at path, and the usual fix.
func fileError(path string, err error) error {
	err = fmt.Errorf("%s: %w", path, cause(err))
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT), errors.Is(err, syscall.EFBIG):
		return hint.With(err, "make room on that node, or choose a destination on a larger disk")
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS), errors.Is(err, syscall.ENOTDIR):
		return hint.With(err, "choose a destination that the job's user can write on every node")
	}
	return err
}

// cause drops the operation and the name from an error: the user has never heard of a draft's
// name or a step's URL.
func cause(err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*url.Error](err); ok {
		return e.Err
	}
	return err
}
