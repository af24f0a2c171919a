package pack

import (
	"cmp"
	"slices"
)

var (
	// pieceCharge is what the search counts for one more piece on every rank, in thousandths of
	// the round's time. It settles near ties in favour of fewer pieces.
	pieceCharge int64 = 10
	// The search for the least time ends within one part in so many.
	closeEnough int64 = 512
)

// A cutter shares the items of a round among its ranks, cutting some. It keeps its memory from
// one round to the next.
type cutter struct {
	*Options
	items []item // of the step
	sweep sweep
}

// cut returns the quickest way that it finds to run the items of a round. A sweep either meets a
// deadline or does not, so each style bisects for the earliest that it can.
func (c *cutter) cut(whole round) round {
	var (
		all   []rest
		total int64
	)
	for _, b := range whole {
		for _, p := range b.pieces {
			all, total = append(all, c.restOf(p)), total+c.items[p.item].cost
		}
	}
	slices.SortFunc(all, rest.compare)
	share := total / int64(c.Ranks)

	best := c.wrap(all)
	bestScore := c.score(best.time(), piecesIn(best)-len(all))
	var pieces [][]piece
	for i, style := range sweepStyles {
		early, late := share, bestScore
		deadline := late - late/closeEnough // a style that cannot beat the best is not pursued
		if i == 0 {
			deadline = min(deadline, share+share/8)
		}
		for late-early > late/closeEnough+1 {
			time, ok := c.sweep.run(c, all, style, deadline)
			if score := c.score(time, len(c.sweep.pieces)-len(all)); ok && score < bestScore {
				pieces, bestScore = c.sweep.result(), score
			}
			if ok && time <= deadline {
				late = time
			} else {
				early = deadline
			}
			deadline = early + (late-early)/2
		}
	}
	for rank := range pieces {
		best[rank] = c.batchOf(pieces[rank])
	}
	c.feedIdleRanks(best)
	return best
}

func (c *cutter) score(time int64, extraPieces int) int64 {
	return time + perMille(time, pieceCharge)/int64(c.Ranks)*int64(extraPieces)
}

func piecesIn(r round) (n int) {
	for _, b := range r {
		n += len(b.pieces)
	}
	return n
}

// wrap lays the items end to end and begins a new batch whenever one is full. That ignores cost,
// but works for every round that a [scale] allows. The last batch of any other may be over budget.
func (c *cutter) wrap(all []rest) round {
	r, rank := make(round, c.Ranks), 0
	for _, next := range all {
		for p := next.piece; p.from < p.to; {
			b := &r[rank]
			n := min(p.tokens(), int64(c.MaxTokens)-b.tokens)
			if rank == c.Ranks-1 {
				n = p.tokens()
			} else if n == 0 || b.samples+next.samples > int64(c.MaxSamples) {
				rank++
				continue
			}
			b.pieces, b.load = append(b.pieces, piece{p.item, span{p.from, p.from + n}}), b.plus(load{n, next.samples, 0})
			p.from += n
		}
	}
	for rank := range r {
		r[rank] = c.batchOf(r[rank].pieces)
	}
	if last := &r[c.Ranks-1]; !c.fits(last.load) {
		last.cost = maxEpochCost
	}
	return r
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
