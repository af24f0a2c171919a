package waiting

import (
	"slices"
	"strings"
)

// peerOf returns the rank at the other end of a send or a receive, or -1 if it can be any.
func (w *Watch) peerOf(c call) int {
	if members := w.groups[c.Group]; c.P2P && 0 <= c.Peer && c.Peer < len(members) {
		return members[c.Peer]
	}
	return -1
}

func (c call) sends() bool { return strings.HasPrefix(c.Call, "send") }

// pairedUp reports whether a rank waits in a send or a receive whose counterpart a peer waits in.
func (w *Watch) pairedUp(i int, peers []int) bool {
	own, _ := w.ranks[i].waitsIn()
	return own.P2P && slices.ContainsFunc(peers, func(peer int) bool {
		return slices.ContainsFunc(w.ranks[peer].last.Pending, func(c call) bool {
			other := w.peerOf(c)
			return c.P2P && c.Group == own.Group && c.sends() != own.sends() && (other == i || other < 0)
		})
	})
}

// cycle returns the ranks whose sends and receives wait only for each other, and so cannot end.
func (w *Watch) cycle(waiters []int, awaiting map[int][]int) []int {
	cycle := slices.DeleteFunc(slices.Clone(waiters), func(i int) bool {
		c, _ := w.ranks[i].waitsIn()
		return !c.P2P || len(awaiting[i]) == 0 || w.pairedUp(i, awaiting[i])
	})
	for {
		inside, awaited := map[int]bool{}, map[int]bool{}
		for _, i := range cycle {
			inside[i] = true
			for _, other := range awaiting[i] {
				awaited[other] = true
			}
		}
		cycle = slices.DeleteFunc(cycle, func(i int) bool {
			return !awaited[i] || slices.ContainsFunc(awaiting[i], func(other int) bool { return !inside[other] })
		})
		if len(cycle) == len(inside) {
			return cycle
		}
	}
}
