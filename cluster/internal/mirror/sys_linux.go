package mirror

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func changeTime(stat *syscall.Stat_t) int64 { return stat.Ctim.Nano() }

func bootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id), err
}

// onNetwork reports whether path is on a file system that shows every client the same inodes.
func onNetwork(path string) bool {
	const lustre, gpfs, beegfs = 0x0bd00bd0, 0x47504653, 0x19830326
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil {
		return false
	}
	switch stat.Type {
	case unix.NFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, lustre, gpfs, beegfs:
		return true
	}
	return false
}

// createNameless creates a file in directory that vanishes with this process, unless it is
// first given a name by linking to the returned path.
func createNameless(directory *os.File) (file *os.File, path string, err error) {
	fd, err := unix.Openat(int(directory.Fd()), ".", unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, "", err
	}
	path = fmt.Sprint("/proc/self/fd/", fd)
	if err := unix.Access(path, unix.F_OK); err != nil {
		unix.Close(fd)
		return nil, "", err
	}
	return os.NewFile(uintptr(fd), path), path, nil
}

// reserve sets aside room for a file, where the file system can. Writing is then faster, and
// a disk that is too small says so before the data is sent.
func reserve(file *os.File, size int64) error {
	err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size)
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return err
	}
	return nil
}
