package transport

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

// A secret is a random text by which two launchers show each other that they have the same user.
type secret struct {
	value string
	// fromEnvironment is true if the user has set [SecretVariable]. Every launcher must then have the value.
	fromEnvironment bool
	// onNetworkFileSystem is true if the secret's file is on a file system that other nodes mount too.
	onNetworkFileSystem bool
}

// loadSecret returns the secret from the environment, or else the one in the user's configuration
// directory. If no secret can be stored there, it returns a random one that matches no other launcher's.
func loadSecret() secret {
	if value := os.Getenv(SecretVariable); value != "" {
		return secret{value: value, fromEnvironment: true}
	}
	if directory, err := os.UserConfigDir(); err == nil {
		path := filepath.Join(directory, "lockstep", "secret")
		value, err := readPrivate(path)
		if errors.Is(err, fs.ErrNotExist) && createSecret(path) == nil {
			value, err = readPrivate(path)
		}
		if err == nil {
			return secret{value: value, onNetworkFileSystem: onNetworkFileSystem(path)}
		}
	}
	return secret{value: rand.Text()}
}

// readPrivate reads a file, and fails if another user could have written or read it.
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

// createSecret writes a temporary file and then links it into place. If several launchers do so at
// once, only one link succeeds, and all launchers then read the same complete file.
func createSecret(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	temporary, err := os.CreateTemp(filepath.Dir(path), "secret-")
	if err != nil {
		return err
	}
	defer os.Remove(temporary.Name())
	_, err = temporary.WriteString(rand.Text() + "\n")
	if err = errors.Join(err, temporary.Close()); err != nil {
		return err
	}
	if err := os.Link(temporary.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
