package offload

import (
	"cmp"
	"math/bits"
	"slices"
)

// A choice is a set of gaps to keep that fits the room of every step.
type choice struct {
	*problem
	kept []bool  // by gap
	left profile // of the room
	bill ledger
}

// keepNone returns the choice of only those gaps that cost nothing.
func (p *problem) keepNone() *choice {
	c := &choice{problem: p, kept: make([]bool, len(p.gaps)), left: newProfile(p.room), bill: p.newLedger()}
	for i, g := range p.gaps {
		if c.kept[i] = g.idle().length == 0; !c.kept[i] {
			c.bill.book(i, 1)
		}
	}
	return c
}

func (c *choice) clone() *choice {
	return &choice{c.problem, slices.Clone(c.kept), profile{c.left.steps, slices.Clone(c.left.nodes)}, c.bill.clone()}
}

func (c *choice) moved() int64 { return c.bill.moved }

func (c *choice) fits(gap int) bool { return c.left.min(c.gaps[gap].idle()) >= c.size(gap) }

// toggle keeps a gap that was not kept, or the reverse.
func (c *choice) toggle(gap int) {
	sign := int64(-1)
	if c.kept[gap] {
		sign = 1
	}
	c.kept[gap] = !c.kept[gap]
	c.left.add(c.gaps[gap].idle(), sign*c.size(gap))
	c.bill.book(gap, sign)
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

// rank sorts gaps by a key. Among equals large chunks go first, which leaves the small
// ones to fill up with and shrinks the room that streaming needs, and equal chunks take turns.
func (p *problem) rank(gaps []int, key func(gap int) int) []int {
	keys := make([]int, len(p.gaps))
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

// stepsPerSaving returns, by gap, for how many steps a byte takes room for each transfer that
// keeping the byte saves. That is the gap's length or, if that is less, the average over its
// version: to keep all live gaps of a version saves a store as well as their loads.
func (p *problem) stepsPerSaving() []int {
	steps := make([]int, len(p.gaps))
	versions := make([]struct{ steps, loads int }, p.versions)
	live := p.liveGaps()
	for _, i := range live {
		g := p.gaps[i]
		if steps[i] = g.to - g.from; g.version != unwritten {
			versions[g.version].steps += steps[i]
			versions[g.version].loads++
		}
	}
	for _, i := range live {
		if v := p.gaps[i].version; v != unwritten {
			steps[i] = min(steps[i], versions[v].steps/(versions[v].loads+1))
		}
	}
	return steps
}

// byLength ranks the gaps shortest first: a byte saved there takes room for the least time.
func (p *problem) byLength() []int {
	steps := p.stepsPerSaving()
	return p.rank(p.liveGaps(), func(gap int) int { return steps[gap] })
}

// byMagnitude is like byLength, but lets size decide between gaps of similar length.
func (p *problem) byMagnitude() []int {
	steps := p.stepsPerSaving()
	return p.rank(p.liveGaps(), func(gap int) int { return bits.Len(uint(steps[gap])) })
}

// byEnd ranks the gaps by the read that ends them. For chunks of one size that is Belady's rule.
func (p *problem) byEnd() []int {
	return p.rank(p.liveGaps(), func(gap int) int { return p.gaps[gap].to })
}

// pin is static pinning: it keeps whole chunks, first those that would be moved most often.
func (p *problem) pin() *choice {
	idle, transfers, bill := make([]int, len(p.chunks)), make([]int, len(p.chunks)), p.newLedger()
	for _, gap := range p.idleGaps() {
		idle[p.gaps[gap].chunk]++
		transfers[p.gaps[gap].chunk] += int(bill.book(gap, 1))
	}
	c := p.keepNone()
	ranked := p.rank(p.idleGaps(), func(gap int) int { return -transfers[p.gaps[gap].chunk] })
	for len(ranked) > 0 {
		gaps := ranked[:idle[p.gaps[ranked[0]].chunk]] // those of one chunk are adjacent
		if !slices.ContainsFunc(gaps, func(gap int) bool { return !c.fits(gap) }) {
			c.keep(gaps)
		}
		ranked = ranked[len(gaps):]
	}
	return c
}
