//go:build !linux

package meeting

import "net/netip"

func onNetworkFileSystem(string) bool { return false }

// socketOwner finds no owner here, so launchers that meet over loopback must share the secret.
func socketOwner(_, _ netip.AddrPort) (uid int, found bool) { return 0, false }
