package offload

import (
	"slices"

	"github.com/lockstep/lockstep/internal/random"
)

const (
	improveWork = 1 << 18 // the gaps that one search looks at, whatever the length of the trace
	minMoves    = 64      // with fewer it is not worth starting
)

// improve mends what the greedy choice leaves unused at the tightest steps. Each move flips a few
// gaps, drops others until all fit, and fills up again. It stands if it moves fewer bytes.
func (c *choice) improve(ranked []int) *choice {
	if c.moved() == 0 || len(ranked) > improveWork/minMoves {
		return c
	}
	var rng random.Source
	var flipped []int
	flip := func(gap int) {
		c.toggle(gap)
		flipped = append(flipped, gap)
	}
	for range min(improveWork/len(ranked), 8*len(ranked)) {
		before := c.moved()
		flipped = flipped[:0]
		for range 1 + rng.Below(3) {
			flip(ranked[rng.Below(len(ranked))])
		}
		chosen := len(flipped)
		others := func(do func(gap int)) {
			for i, start := 0, rng.Below(len(ranked)); i < len(ranked); i++ {
				if gap := ranked[(start+i)%len(ranked)]; !slices.Contains(flipped[:chosen], gap) {
					do(gap)
				}
			}
		}
		others(func(gap int) {
			if c.kept[gap] && c.overfull() && c.left.min(c.gaps[gap].idle()) < 0 {
				flip(gap)
			}
		})
		others(func(gap int) {
			if !c.kept[gap] && c.fits(gap) {
				flip(gap)
			}
		})
		if c.overfull() || c.moved() >= before {
			for _, gap := range flipped {
				c.toggle(gap)
			}
		}
	}
	return c
}

func (c *choice) overfull() bool { return c.left.least() < 0 }
