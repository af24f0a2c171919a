package offload

import (
	"slices"

	"github.com/lockstep/lockstep/internal/random"
)

const (
	annealWork    = 1 << 26 // the rectangles that one search looks at, whatever the length of the trace
	maxRectangles = 1 << 13 // with more, each would be moved too seldom to gain anything
	whole         = 1 << 10 // shares are counted in so many parts
)

// An annealer wins back the loads that holes in the arena have cost, by simulated annealing.
//
// A move joins a stay with the next one of its chunk, or shifts it, and pushes aside what is in
// the way. It stands unless the loads then cost more than before by some allowance, which shrinks
// to nothing as the work is used up.
//
// Most moves trade one load for another of much the same size. To give those a direction, a load
// gets a discount for the time in which it leaves its place to others. That shrinks to nothing too.
type annealer struct {
	*draft
	rng      random.Source
	bill     ledger
	discount int64 // the share of its size that a load gets back after a long gap
	long     int   // the idle steps from which a gap counts as long

	allowance int64    // what the current move may still cost
	displaced []stay   // those that it has yet to find a place for
	charges   []charge // those of the current move
	costs     []int64  // scratch
}

// A charge is an entry in the ledger.
type charge struct {
	gap  int
	sign int64
}

// anneal returns the best layout that it finds, and stops early at one that moves only so much.
// The layout must move more than that.
func (l *layout) anneal(discount, enough int64) *layout {
	a := &annealer{draft: newDraft(l), rng: random.Source(discount), bill: l.ledgerOf(l.stays), long: 2*l.medianDroppedGap() + 1}
	work := min(annealWork, 500*int64(len(l.stays))*int64(len(l.stays)))
	for int64(a.work) < work && l.moved > enough {
		heat := whole - whole*int64(a.work)/work
		a.discount = discount * heat / whole
		if a.try(heat); a.bill.moved < l.moved {
			l = &layout{l.problem, a.stays(), a.bill.moved}
		}
	}
	return l
}

func (l *layout) medianDroppedGap() int {
	var lengths []int
	for _, s := range l.stays {
		if !s.pinned {
			lengths = append(lengths, l.gaps[l.after(s.first, -1)].idle().length)
		}
	}
	slices.Sort(lengths)
	return lengths[len(lengths)/2]
}

// price returns what it costs not to keep a gap.
func (a *annealer) price(gap int) int64 { return a.priceOf(gap, a.bill.transfers(gap)) }

// priceOf returns the cost of so many transfers of a gap's chunk, less the discount on the load.
func (a *annealer) priceOf(gap int, transfers int64) int64 {
	share := a.discount * int64(min(a.gaps[gap].idle().length, a.long)) / int64(a.long)
	return a.size(gap) * max(0, transfers*whole-share) / whole
}

// charge counts the transfers of the gap before a stay, or with -1 takes them back.
func (a *annealer) charge(s stay, sign int64) {
	gap := a.after(s.first, -1)
	a.charges = append(a.charges, charge{gap, sign})
	a.allowance -= sign * a.priceOf(gap, a.bill.book(gap, sign))
}

// try makes one move, and undoes it if it costs too much.
func (a *annealer) try(heat int64) {
	a.work += 16
	t := a.rectangles[a.rng.Below(len(a.rectangles))]
	if t.size() == 0 || t.pinned && a.rng.Below(4) > 0 { // a pinned rectangle has much in its way
		return
	}
	// At full heat a tenth of the size on average, and at most four tenths.
	a.allowance = t.size() * heat / whole * int64(a.rng.Below(20)*a.rng.Below(20)) / whole
	a.charges = a.charges[:0]
	a.lift(t)
	move := a.shifted
	if !t.pinned && a.rng.Below(2) == 0 {
		move = a.joined
	}
	if a.push(move(t)) {
		a.commit()
		return
	}
	a.undo()
	for _, c := range slices.Backward(a.charges) {
		a.bill.book(c.gap, -c.sign)
	}
}

// joined keeps the gap after a rectangle. The longer stay lies where either part did, or where it is cheapest.
func (a *annealer) joined(t rectangle) stay {
	s := a.stayOf(t)
	if gap := a.after(s.first, s.reads); gap == s.first {
		a.charge(s, -1)
		s.pinned, s.lead = true, 0
	} else {
		next := a.startingAt(gap)
		a.lift(next)
		a.charge(a.stayOf(next), -1)
		if s.reads += int(next.reads); a.rng.Below(2) == 0 {
			s.offset = next.low
		}
	}
	if a.rng.Below(3) == 0 {
		s, _ = a.cheapest(s, a.allowance)
	}
	return s
}

// shifted slides a rectangle until it touches another, which joins holes, or lays it on another.
func (a *annealer) shifted(t rectangle) stay {
	s, others := a.stayOf(t), a.beside(t)
	above := firstFrom(others, t.low)
	switch kind := a.rng.Below(4); {
	case kind == 0 || len(others) == 0:
		s.offset = 0
		for _, other := range others[:above] {
			s.offset = max(s.offset, other.high)
		}
	case kind == 1:
		s.offset = a.lowOrTop(others[above:]) - t.size()
	case kind == 2:
		s.offset = others[a.rng.Below(len(others))].low
	default:
		s.offset = others[a.rng.Below(len(others))].high - t.size()
	}
	s.offset = max(0, min(s.offset, a.lowOrTop(nil)-t.size()))
	return s
}

// lowOrTop returns where the first of the rectangles starts or, if there is none, where the arena ends.
func (a *annealer) lowOrTop(rectangles []rectangle) int64 {
	if len(rectangles) == 0 {
		return a.Budget / a.Align * a.Align
	}
	return rectangles[0].low
}
