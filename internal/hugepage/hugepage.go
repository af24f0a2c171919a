// Package hugepage allocates the few slices that grow with the data set.
//
// Filling such a slice costs a page fault every 4 KiB, and reading it at random costs a
// TLB miss an element. Most Linux systems use 2 MiB pages only where asked, and the Go
// runtime does not ask.
package hugepage

import "unsafe"

const pageSize = 2 << 20

// Make is make([]int32, n), backed by huge pages where the system has them.
func Make(n int) []int32 {
	s := make([]int32, n)
	if 4*n >= 2*pageSize {
		advise(unsafe.Slice((*byte)(unsafe.Pointer(&s[0])), 4*n))
	}
	return s
}
