package mirror

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
)

// A state tells a file from every other on its machine, and from itself before any change.
// The zero state is that of a file that does not exist.
type state struct {
	exists                  bool
	mode                    fs.FileMode
	device, inode           uint64
	size, modified, changed int64
}

func stateOf(info fs.FileInfo) state {
	stat := info.Sys().(*syscall.Stat_t)
	device := uint64(stat.Dev) //nolint:unconvert // It is narrower on macOS.
	return state{true, info.Mode(), device, stat.Ino, info.Size(), info.ModTime().UnixNano(), changeTime(stat)}
}

// A stamp is a digest of the states of a manifest's entries at some path. Machines that get
// the same stamp see the same files, or lack the same files in the same place.
type stamp [sha256.Size]byte

func (m manifest) stamp(path string, states []state) stamp {
	hash, disks := sha256.New(), disks{}
	for i, s := range states {
		if s.exists {
			fmt.Fprintln(hash, i, disks.name(s.device, filepath.Join(path, m[i].Path)), s.inode, s.size, s.modified, s.changed)
		}
	}
	// Where there is nothing yet, the nearest directory that exists stands for the place.
	for found := states[0]; !found.exists && path != filepath.Dir(path); {
		fmt.Fprintln(hash, filepath.Base(path))
		path = filepath.Dir(path)
		if info, err := os.Stat(path); err == nil {
			found = stateOf(info)
			fmt.Fprintln(hash, disks.name(found.device, path), found.inode)
		}
	}
	return stamp(hash.Sum(nil))
}

// disks remembers the names that this machine's devices have for all machines.
type disks map[uint64]string

func (d disks) name(device uint64, pathOnIt string) string {
	switch {
	case d[device] != "":
	case onNetwork(pathOnIt):
		d[device] = "network" // Each client numbers such a device in its own way.
	default:
		d[device] = fmt.Sprint(machine(), " ", device)
	}
	return d[device]
}

// machine names the running kernel, which containers share and clones of a disk image do not.
var machine = sync.OnceValue(func() string {
	if id, err := bootID(); err == nil {
		return id
	}
	return rand.Text()
})
