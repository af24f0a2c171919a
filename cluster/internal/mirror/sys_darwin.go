package mirror

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func changeTime(stat *syscall.Stat_t) int64 { return stat.Ctimespec.Nano() }

func bootID() (string, error) { return unix.Sysctl("kern.bootsessionuuid") }

func onNetwork(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && unix.ByteSliceToString(stat.Fstypename[:]) == "nfs"
}

func createNameless(*os.File) (file *os.File, path string, err error) {
	return nil, "", errors.ErrUnsupported
}

func reserve(*os.File, int64) error { return nil }
