package transport

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// networkFileSystems are the types of file system, as statfs numbers them, on which clusters keep home directories.
var networkFileSystems = []uint32{
	unix.NFS_SUPER_MAGIC,
	unix.CEPH_SUPER_MAGIC,
	0x0bd00bd0, // Lustre
	0x47504653, // GPFS
	0x19830326, // BeeGFS
	0xaad7aaea, // PanFS
}

func onNetworkFileSystem(path string) bool {
	var info unix.Statfs_t
	return unix.Statfs(path, &info) == nil && slices.Contains(networkFileSystems, uint32(info.Type))
}

// socketOwner returns the user who owns the TCP socket from one address to another, if that socket
// is in this network namespace.
func socketOwner(from, to netip.AddrPort) (uid int, found bool) {
	for name, ipv6 := range map[string]bool{"tcp": false, "tcp6": true} {
		table, _ := os.ReadFile("/proc/net/" + name) // If the table cannot be read, the socket is not found.
		if uid, found = findOwner(string(table), tableAddress(from, ipv6), tableAddress(to, ipv6)); found {
			return uid, true
		}
	}
	return 0, false
}

// tableAddress formats an address as /proc/net/tcp does: as 32-bit words in the machine's byte order.
func tableAddress(address netip.AddrPort, ipv6 bool) (text string) {
	ip := address.Addr().Unmap().AsSlice()
	if wide := address.Addr().As16(); ipv6 {
		ip = wide[:]
	}
	for word := range slices.Chunk(ip, 4) {
		text += fmt.Sprintf("%08X", binary.NativeEndian.Uint32(word))
	}
	return fmt.Sprintf("%s:%04X", text, address.Port())
}

// findOwner looks a socket up in the text of /proc/net/tcp. It skips sockets that have no inode:
// those have been closed, and the kernel lists root as their owner.
func findOwner(table, from, to string) (uid int, found bool) {
	const local, remote, owner, inode = 1, 2, 7, 9 // column numbers
	for line := range strings.Lines(table) {
		if row := strings.Fields(line); len(row) > inode && row[local] == from && row[remote] == to && row[inode] != "0" {
			uid, err := strconv.Atoi(row[owner])
			return uid, err == nil
		}
	}
	return 0, false
}
