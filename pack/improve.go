package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// A remainder is a batch without one of its items, or with all of them if the item is nil.
type remainder struct {
	part
	item *part
}

func (d *draft) remainderOf(b, item int) remainder {
	batch := &d.batches[b]
	return remainder{d.without(&batch.part, batch.items[item].rows), batch.items[item]}
}

// improved exchanges items between the slowest rank and any rank, for as long as that makes both
// quicker than the slowest was, and for at most so much work.
func (d *draft) improved(work int) *draft {
	limit, ranks := d.work+work, ints.Indices(d.Ranks)
	for progress := true; progress && d.work < limit && d.time()-d.minTime > d.minTime/closeEnough; {
		slices.SortStableFunc(ranks, func(a, b int32) int { return cmp.Compare(d.times[a], d.times[b]) })
		slowest := int(ranks[len(ranks)-1])
		d.work += len(ranks)
		progress = slices.ContainsFunc(ranks, func(other int32) bool { return d.relieve(slowest, int(other), limit) })
	}
	return d
}

// relieve goes through the pairs of two ranks' batches, and reports whether it changed any.
func (d *draft) relieve(slow, other, limit int) (changed bool) {
	for a := slow * d.accum; a < (slow+1)*d.accum; a++ {
		for b := other * d.accum; b < (other+1)*d.accum; b++ {
			if d.work >= limit || d.times[slow] < d.times[other] {
				return changed
			}
			if slow != other || a < b {
				changed = d.improvePair(a, b, limit) || changed
			}
		}
	}
	return changed
}

// improvePair makes the best exchange between two batches: of an item for an item, of an item for
// nothing, or of the whole batches.
func (d *draft) improvePair(a, b, limit int) bool {
	d.work++
	rankA, rankB := d.rankOf(a), d.rankOf(b)
	var bestA, bestB *remainder
	goal := d.times[rankA] - d.times[rankA]/(8*closeEnough)
	best := goal
	fromA, fromB := d.remainders(a, limit), d.remainders(b, limit)
	for i := 0; i < len(fromA) && d.work < limit; i++ {
		for j := range fromB {
			if time := d.timeAfter(a, b, &fromA[i], &fromB[j]); time < best {
				bestA, bestB, best = &fromA[i], &fromB[j], time
			}
		}
	}
	moved := d.batches[a].time - d.batches[b].time
	if rankA != rankB && max(d.times[rankA]-moved, d.times[rankB]+moved) < best {
		d.batches[a], d.batches[b] = d.batches[b], d.batches[a]
		d.times[rankA], d.times[rankB] = d.times[rankA]-moved, d.times[rankB]+moved
		return true
	}
	if best < goal {
		d.exchange(a, b, bestA, bestB)
	}
	return best < goal
}

// remainders lists what a batch could give up: nothing, or any of an even selection of its items.
// Filler can neither give nor take.
func (d *draft) remainders(b, limit int) (all []remainder) {
	const most = 16
	items := len(d.batches[b].items)
	if items == 0 {
		return nil
	}
	all = append(make([]remainder, 0, 1+min(items, most)), remainder{part: d.batches[b].part})
	for i := 0; i < min(items, most) && d.work < limit; i++ {
		all = append(all, d.remainderOf(b, i*items/min(items, most)))
	}
	return all
}

// with returns the bulk of a remainder and the item that another remainder has given up.
func (d *draft) with(r, giver *remainder) bulk {
	if giver.item == nil {
		return r.bulk
	}
	return d.joined(&r.part, giver.item)
}

// timeAfter returns the time of the slower of two ranks if their batches a and b exchanged items.
// That is never if a batch would be empty or over budget.
func (d *draft) timeAfter(a, b int, fromA, fromB *remainder) int64 {
	bulkA, bulkB := d.with(fromA, fromB), d.with(fromB, fromA)
	timeA, timeB := d.timeUnlessEmpty(bulkA), d.timeUnlessEmpty(bulkB)
	if max(timeA, timeB) == never {
		return never
	}
	addedA, addedB := timeA-d.batches[a].time, timeB-d.batches[b].time
	if d.rankOf(a) == d.rankOf(b) {
		return d.times[d.rankOf(a)] + addedA + addedB
	}
	return max(d.times[d.rankOf(a)]+addedA, d.times[d.rankOf(b)]+addedB)
}

func (m *meter) timeUnlessEmpty(b bulk) int64 {
	if b.whole.samples == 0 {
		return never
	}
	return m.time(b)
}

func (d *draft) exchange(a, b int, fromA, fromB *remainder) {
	d.replace(a, fromA, fromB.item)
	d.replace(b, fromB, fromA.item)
}

// replace makes batch b a remainder and any item.
func (d *draft) replace(b int, r *remainder, item *part) {
	batch := &d.batches[b]
	batch.part = r.part
	batch.items = slices.DeleteFunc(batch.items, func(own *part) bool { return own == r.item })
	if item != nil {
		batch.add(item, d.joined(&batch.part, item))
		batch.items = append(batch.items, item)
	}
	d.reprice(b)
}
