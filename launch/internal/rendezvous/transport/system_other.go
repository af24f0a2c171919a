//go:build !linux

package transport

import "net/netip"

func onNetworkFileSystem(string) bool { return false }

// socketOwner never finds an owner on this system, so launchers that connect over loopback must share the secret.
func socketOwner(_, _ netip.AddrPort) (uid int, found bool) { return 0, false }
