package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// Where whole samples fit, cutting must save a share of the round's time. Ranks then meet in every
// layer, which the cost model does not charge for.
const (
	// cutGain is that share, in thousandths, where the round has an outlier: an item that costs more
	// than a rank's share, or outlierRatio times the mean.
	cutGain, outlierRatio = 30, 4
	// packingGain applies where like items merely pack badly. It is above what cutting gains on the
	// GSM8K, OpenChat and arXiv lengths, at two to four samples a batch.
	packingGain = 150
)

const (
	// The search for the least time ends within one part in closeEnough.
	closeEnough = 512
	// pieceCharge is the time, in thousandths of the round's, that one piece fewer on every rank is
	// worth. Each piece is a call of the attention kernel.
	pieceCharge = 10
)

// A cutter shares the items of a round among its ranks, cutting some. It keeps its memory from
// one round to the next.
type cutter struct {
	*Options
	items []item // of the step
	sweep sweep
}

// cutWhereNeeded cuts the rounds of a step that do not fit, and those that gain enough by it.
// Whole rounds may make up for each other, so the step as a whole must gain too.
func (c *cutter) cutWhereNeeded(rounds []round) []round {
	balanced := slices.Clone(rounds)
	var margin int64
	for i, whole := range rounds {
		if !c.withinBudget(whole) {
			rounds[i], _ = c.cut(whole)
			balanced[i] = rounds[i]
		} else if gain, ok := c.gainNeeded(whole); ok {
			if cut, ok := c.cut(whole); ok && cut.time() < whole.time()-gain {
				balanced[i], margin = cut, margin+gain
			}
		}
	}
	if stepTime(balanced) < stepTime(rounds)-margin {
		return balanced
	}
	return rounds
}

// gainNeeded returns the time that cutting a round must save, and whether there is that much to
// save. Items of up to half a rank's share are short, and never the reason for a cut.
func (c *cutter) gainNeeded(r round) (gain int64, possible bool) {
	var total, costliest, items int64
	for _, b := range r {
		for _, p := range b.pieces {
			total, costliest = total+c.items[p.item].cost, max(costliest, c.items[p.item].cost)
		}
		items += int64(len(b.pieces))
	}
	share := total / int64(c.Ranks)
	if gain = perMille(r.time(), packingGain); costliest > share || costliest/outlierRatio > total/max(items, 1) {
		gain = perMille(r.time(), cutGain)
	}
	return gain, r.time()-gain > share && costliest > share/2
}

// cut returns the quickest way that it finds to run the items of a round. It reports whether that
// is within budget, as it is for every round that a [scale] allows.
func (c *cutter) cut(whole round) (round, bool) {
	all := c.deepestFirst(whole)
	c.sweep.crowded = false
	ranks, time := c.search(all, 0)

	// A sweep gives all the shortest items to a few ranks. If those run out of places for samples,
	// more and more of them are dealt out evenly beforehand.
	for dealt, each := 0, (len(all)-1)/c.Ranks; c.sweep.crowded && dealt < each; {
		dealt += ints.CeilDiv(each-dealt, 2)
		if other, otherTime := c.search(all, dealt); other != nil && (ranks == nil || otherTime < time) {
			ranks, time = other, otherTime
		}
	}
	if ranks == nil {
		ranks = c.wrap(all)
	}
	r := make(round, c.Ranks)
	for rank, pieces := range ranks {
		r[rank] = c.batchOf(pieces)
	}
	c.feedIdleRanks(r)
	return r, c.withinBudget(r)
}

// deepestFirst lists the items of a round. Plain numbers sort several times as fast as rests would.
func (c *cutter) deepestFirst(whole round) []rest {
	var order []int64 // the negated depth in the high half, the item in the low
	for _, b := range whole {
		for _, p := range b.pieces {
			order = append(order, -c.items[p.item].depth(p.to-1)<<32|int64(p.item))
		}
	}
	slices.Sort(order)
	all := make([]rest, len(order))
	for i, both := range order {
		item := int(int32(both))
		all[i] = c.restOf(piece{item, span{0, c.items[item].tokens}})
	}
	return all
}

// search bisects for the earliest deadline that a sweep meets, and returns the pieces on each rank
// in the quickest sweep that it saw, with its time. It returns nil if none was within budget.
func (c *cutter) search(all []rest, dealt int) (ranks [][]piece, best int64) {
	var total load
	for i := range all {
		total = total.plus(all[i].load())
	}
	share := total.cost / int64(c.Ranks)
	missed, best := share-1, total.cost+c.Cost.Fetch*total.tokens+2
	pieces := 0
	for best-missed > best/closeEnough+1 {
		// The answer is usually near the ranks' share, so the first strides are short.
		deadline := missed + min((best-missed)/2, missed-share+share/16+2)
		time, ok := c.sweep.run(c, all, dealt, deadline)
		if ok && time < best {
			ranks, best, pieces = c.sweep.result(), time, len(c.sweep.pieces)
		}
		if !ok || time > deadline {
			missed = deadline
		}
	}
	if ranks == nil {
		return nil, 0
	}

	// The last fraction of a percent is often bought with many small pieces.
	time, ok := c.sweep.run(c, all, dealt, best+perMille(best, pieceCharge)/2)
	if saved := int64(pieces - len(c.sweep.pieces)); ok && time < best+perMille(best, pieceCharge)/int64(c.Ranks)*saved {
		return c.sweep.result(), time
	}
	return ranks, best
}

// wrap lays the items end to end, and begins a new batch whenever one is full. That ignores cost,
// and is the last resort where MaxSamples defeats the sweeps.
func (c *cutter) wrap(all []rest) [][]piece {
	ranks, rank := make([][]piece, c.Ranks), 0
	var open load
	for _, next := range all {
		for p := next.piece; p.tokens() > 0; {
			n := min(p.tokens(), int64(c.MaxTokens)-open.tokens)
			if rank == c.Ranks-1 {
				n = p.tokens()
			} else if n == 0 || open.samples+next.samples > int64(c.MaxSamples) {
				rank, open = rank+1, load{}
				continue
			}
			ranks[rank], open = append(ranks[rank], p.head(n)), open.plus(load{n, next.samples, 0})
			p.from += n
		}
	}
	return ranks
}

// feedIdleRanks gives each empty batch a piece from the slowest that has several.
func (c *cutter) feedIdleRanks(r round) {
	for idle := range r {
		if len(r[idle].pieces) > 0 {
			continue
		}
		var donor *batch
		for rank := range r {
			if b := &r[rank]; len(b.pieces) > 1 && (donor == nil || b.cost > donor.cost) {
				donor = b
			}
		}
		if donor == nil {
			return
		}
		given := slices.MinFunc(donor.pieces, func(a, b piece) int { return cmp.Compare(a.from, b.from) })
		r[idle] = c.batchOf([]piece{given})
		*donor = c.batchOf(slices.DeleteFunc(donor.pieces, func(p piece) bool { return p == given }))
	}
}
