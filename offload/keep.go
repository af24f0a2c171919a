package offload

import (
	"cmp"
	"math/bits"
	"slices"
)

// A choice is a set of gaps to keep that fits the room of every step.
type choice struct {
	*problem
	kept   []bool  // by gap
	left   profile // of the room
	loaded int64
}

// keepNone returns the choice of only those gaps that cost nothing.
func (p *problem) keepNone() *choice {
	c := &choice{problem: p, kept: make([]bool, len(p.gaps)), left: newProfile(p.room)}
	for i, g := range p.gaps {
		if c.kept[i] = g.idle().length == 0; !c.kept[i] {
			c.loaded += p.chunks[g.chunk].bytes
		}
	}
	return c
}

func (c *choice) clone() *choice {
	return &choice{c.problem, slices.Clone(c.kept), profile{c.left.steps, slices.Clone(c.left.nodes)}, c.loaded}
}

func (c *choice) fits(gap int) bool { return c.left.min(c.gaps[gap].idle()) >= c.size(gap) }

// toggle keeps a gap that was not kept, or the reverse.
func (c *choice) toggle(gap int) {
	sign := int64(-1)
	if c.kept[gap] {
		sign = 1
	}
	c.kept[gap] = !c.kept[gap]
	c.left.add(c.gaps[gap].idle(), sign*c.size(gap))
	c.loaded += sign * c.chunks[c.gaps[gap].chunk].bytes
}

// keep adds each of the gaps in turn that still fits.
func (c *choice) keep(gaps []int) *choice {
	for _, gap := range gaps {
		if !c.kept[gap] && c.fits(gap) {
			c.toggle(gap)
		}
	}
	return c
}

// rank sorts the idle gaps by a key. Among equals large chunks go first, which leaves the small
// ones to fill up with and shrinks the room that streaming needs, and equal chunks take turns.
func (p *problem) rank(key func(gap int) int) []int {
	keys := make([]int, len(p.gaps))
	gaps := p.idleGaps()
	for _, gap := range gaps {
		keys[gap] = key(gap)
	}
	slices.SortFunc(gaps, func(a, b int) int {
		if keys[a] != keys[b] {
			return cmp.Compare(keys[a], keys[b])
		}
		x, y := &p.chunks[p.gaps[a].chunk], &p.chunks[p.gaps[b].chunk]
		return cmp.Or(cmp.Compare(y.size, x.size), cmp.Compare(x.turn, y.turn), cmp.Compare(a, b))
	})
	return gaps
}

// byLength ranks the gaps shortest first: a byte saved there takes room for the least time.
func (p *problem) byLength() []int {
	return p.rank(func(gap int) int { return p.gaps[gap].to - p.gaps[gap].from })
}

// byMagnitude is like byLength, but lets size decide between gaps of similar length.
func (p *problem) byMagnitude() []int {
	return p.rank(func(gap int) int { return bits.Len(uint(p.gaps[gap].to - p.gaps[gap].from)) })
}

// byEnd ranks the gaps by the read that ends them. For chunks of one size that is Belady's rule.
func (p *problem) byEnd() []int {
	return p.rank(func(gap int) int { return p.gaps[gap].to })
}

// pin is static pinning: it keeps whole chunks, first those that would be loaded most often.
func (p *problem) pin() *choice {
	loads := make([]int, len(p.chunks))
	for _, gap := range p.idleGaps() {
		loads[p.gaps[gap].chunk]++
	}
	c := p.keepNone()
	ranked := p.rank(func(gap int) int { return -loads[p.gaps[gap].chunk] })
	for len(ranked) > 0 {
		gaps := ranked[:loads[p.gaps[ranked[0]].chunk]] // those of one chunk are adjacent
		if !slices.ContainsFunc(gaps, func(gap int) bool { return !c.fits(gap) }) {
			c.keep(gaps)
		}
		ranked = ranked[len(gaps):]
	}
	return c
}
