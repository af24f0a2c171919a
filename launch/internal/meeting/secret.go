package meeting

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// SecretVariable names the environment variable in which a user can give a job's secret.
const SecretVariable = "LOCKSTEP_SECRET"

// A secret proves that two launchers are one user's.
type secret struct {
	value     string
	given     bool // in the environment, so every launcher must have it
	onNetwork bool // in a home directory on a network file system, which the other nodes mount too
}

// loadSecret returns the secret from the environment, or else the one in the user's configuration
// directory. A user who can keep none there gets one that matches no other launcher's.
func loadSecret() secret {
	if value := os.Getenv(SecretVariable); value != "" {
		return secret{value: value, given: true}
	}
	if directory, err := os.UserConfigDir(); err == nil {
		path := filepath.Join(directory, "lockstep", "secret")
		value, err := readPrivate(path)
		if errors.Is(err, fs.ErrNotExist) && createSecret(path) == nil {
			value, err = readPrivate(path)
		}
		if err == nil {
			return secret{value: value, onNetwork: onNetworkFileSystem(path)}
		}
	}
	return secret{value: rand.Text()}
}

// readPrivate reads a file that no other user can have written or read.
func readPrivate(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	if int(info.Sys().(*syscall.Stat_t).Uid) != os.Getuid() || info.Mode().Perm()&0o077 != 0 || info.Size() == 0 {
		return "", fs.ErrPermission
	}
	text, err := io.ReadAll(file)
	return string(text), err
}

// createSecret links a finished file into place. Of the launchers that do so at once, one succeeds,
// and all then read its secret.
func createSecret(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "secret-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.WriteString(rand.Text() + "\n")
	if err = errors.Join(err, draft.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
