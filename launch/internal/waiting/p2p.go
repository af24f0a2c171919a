package waiting

import (
	"slices"
	"strings"
)

// peerOf returns the rank at the other end of a send or a receive, or -1 if that can be any rank.
func (w *Watcher) peerOf(c call) int {
	if members := w.groups[c.Group]; c.P2P && 0 <= c.Peer && c.Peer < len(members) {
		return members[c.Peer]
	}
	return -1
}

func (c call) isSend() bool { return strings.HasPrefix(c.Name, "send") }

// hasCounterpart reports whether rank i waits in a send for which one of the peers has posted the receive,
// or in a receive for which one of the peers has posted the send.
func (w *Watcher) hasCounterpart(i int, peers []int) bool {
	own, _ := w.ranks[i].blockingCall()
	return own.P2P && slices.ContainsFunc(peers, func(peer int) bool {
		return slices.ContainsFunc(w.ranks[peer].last.Pending, func(c call) bool {
			other := w.peerOf(c)
			return c.P2P && c.Group == own.Group && c.isSend() != own.isSend() && (other == i || other < 0)
		})
	})
}

// findP2PCycle returns the ranks whose sends and receives wait only for each other, and so can never finish.
//
// It starts from all ranks that wait in a send or a receive without a counterpart. It then drops each rank
// that waits for a rank outside that set, or that no rank in the set waits for, until none is left to drop.
func (w *Watcher) findP2PCycle(waiters []int, waitsFor map[int][]int) []int {
	cycle := slices.DeleteFunc(slices.Clone(waiters), func(i int) bool {
		c, _ := w.ranks[i].blockingCall()
		return !c.P2P || len(waitsFor[i]) == 0 || w.hasCounterpart(i, waitsFor[i])
	})
	for {
		inside, awaited := map[int]bool{}, map[int]bool{}
		for _, i := range cycle {
			inside[i] = true
			for _, other := range waitsFor[i] {
				awaited[other] = true
			}
		}
		cycle = slices.DeleteFunc(cycle, func(i int) bool {
			return !awaited[i] || slices.ContainsFunc(waitsFor[i], func(other int) bool { return !inside[other] })
		})
		if len(cycle) == len(inside) {
			return cycle
		}
	}
}
