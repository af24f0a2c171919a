package transport

import (
	"strconv"
	"strings"
	"testing"
)

const table = `  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode
   0: 0100007F:A101 0100007F:8B86 06 00000000:00000000 03:000004A8 00000000     0        0 0 3 00000000371d8ba7
   1: 0100007F:8B86 0100007F:A101 01 00000000:00000000 00:00000000 00000000  1000        0 121 1 00000000b29249d0
`

func TestAClosedSocketIsNotRoots(t *testing.T) {
	if uid, found := findOwner(table, "0100007F:8B86", "0100007F:A101"); uid != 1000 || !found {
		t.Errorf("the open socket: got %d, %v", uid, found)
	}
	if uid, found := findOwner(table, "0100007F:A101", "0100007F:8B86"); found {
		t.Errorf("the closed socket: got %d", uid)
	}
}

func FuzzFindOwner(f *testing.F) {
	f.Add(table, "0100007F:8B86", "0100007F:A101")
	f.Fuzz(func(t *testing.T, table, from, to string) {
		uid, found := findOwner(table, from, to)
		digits := strings.TrimPrefix(strconv.Itoa(uid), "-")
		if found && (!strings.Contains(table, from) || !strings.Contains(table, to) || !strings.Contains(table, digits)) {
			t.Errorf("found %d", uid)
		}
	})
}
