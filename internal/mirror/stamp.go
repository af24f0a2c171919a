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

// A version tells a file from every other on its disk, and from itself before any change.
type version struct {
	inode                   uint64
	size, modified, changed int64
}

func versionOf(info fs.FileInfo) version {
	stat := info.Sys().(*syscall.Stat_t)
	return version{stat.Ino, info.Size(), info.ModTime().UnixNano(), changeTime(stat)}
}

// A stamp is a digest of the disks and versions of a manifest's entries at some path.
// Machines that get the same stamp see the same files, or lack the same files in the
// same place.
type stamp [sha256.Size]byte

// stamp takes what was found at path for each entry, nil for nothing.
func (m manifest) stamp(path string, found []fs.FileInfo) stamp {
	hash := sha256.New()
	disks := map[uint64]string{}
	diskOf := func(path string, info fs.FileInfo) string {
		device := uint64(info.Sys().(*syscall.Stat_t).Dev) //nolint:unconvert // It is narrower on macOS.
		if _, known := disks[device]; !known && !onNetwork(path) {
			disks[device] = fmt.Sprint(machine(), " ", device)
		} else if !known {
			disks[device] = "network" // Each client numbers such a device in its own way.
		}
		return disks[device]
	}
	for i, info := range found {
		if info != nil {
			fmt.Fprintln(hash, i, diskOf(filepath.Join(path, m[i].Path), info), versionOf(info))
		}
	}
	if found[0] == nil { // The nearest folder that exists stands for the place.
		for missing := path; missing != filepath.Dir(missing); missing = filepath.Dir(missing) {
			fmt.Fprintln(hash, filepath.Base(missing))
			if info, err := os.Stat(filepath.Dir(missing)); err == nil {
				fmt.Fprintln(hash, diskOf(filepath.Dir(missing), info), versionOf(info).inode)
				break
			}
		}
	}
	return stamp(hash.Sum(nil))
}

// machine names the running kernel, which containers share and clones of a disk image do not.
var machine = sync.OnceValue(func() string {
	if id, err := bootID(); err == nil {
		return id
	}
	return rand.Text()
})
