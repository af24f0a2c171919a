package offload

import (
	"math"
	"math/bits"
)

// A profile is a number for each step, with logarithmic addition to an arc and minimum over one.
// It is a segment tree in which a node's minimum is the sum of the values from the root down to it.
type profile struct {
	steps int
	nodes []int64 // the root is 1, and the second half are the leaves
}

func newProfile(values []int64) profile {
	leaves := leavesFor(len(values))
	p := profile{len(values), make([]int64, 2*leaves)}
	for i := leaves + copy(p.nodes[leaves:], values); i < len(p.nodes); i++ {
		p.nodes[i] = math.MaxInt64 / 2
	}
	for node := leaves - 1; node > 0; node-- {
		p.lift(node)
	}
	return p
}

// leavesFor returns a power of two above the number of steps.
func leavesFor(steps int) int { return 1 << bits.Len(uint(steps)) }

// runs cuts an arc where it passes the last step. Each run is [low, high), and may be empty.
func (a arc) runs(steps int) [2]struct{ low, high int } {
	low := (a.start + steps) % steps
	return [2]struct{ low, high int }{{low, min(low+a.length, steps)}, {0, max(low+a.length-steps, 0)}}
}

// lift moves what a node's children have in common into the node.
func (p profile) lift(node int) {
	least := min(p.nodes[2*node], p.nodes[2*node+1])
	p.nodes[2*node] -= least
	p.nodes[2*node+1] -= least
	p.nodes[node] += least
}

func (p profile) add(a arc, amount int64) {
	for _, run := range a.runs(p.steps) {
		if run.low == run.high {
			continue
		}
		first, last := run.low+len(p.nodes)/2, run.high-1+len(p.nodes)/2
		p.nodes[first] += amount
		if last != first {
			p.nodes[last] += amount
		}
		for ; first > 1; first, last = first/2, last/2 {
			if first/2 != last/2 {
				p.nodes[first^1] += amount * int64(1-first&1)
				p.nodes[last^1] += amount * int64(last&1)
				p.lift(last / 2)
			}
			p.lift(first / 2)
		}
	}
}

func (p profile) min(a arc) int64 {
	least := int64(math.MaxInt64)
	for _, run := range a.runs(p.steps) {
		if run.low == run.high {
			continue
		}
		first, last := run.low+len(p.nodes)/2, run.high-1+len(p.nodes)/2
		var left, right int64
		for ; first > 0; first, last = first/2, last/2 {
			left, right = left+p.nodes[first], right+p.nodes[last]
			if first/2 != last/2 && first&1 == 0 {
				left = min(left, p.nodes[first+1])
			}
			if first/2 != last/2 && last&1 == 1 {
				right = min(right, p.nodes[last-1])
			}
		}
		least = min(least, left, right)
	}
	return least
}

// least returns the minimum over all steps.
func (p profile) least() int64 { return p.nodes[1] }
