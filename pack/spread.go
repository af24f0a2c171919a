package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/heap"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// spread stretches a tight packing over so many batches. The new batches, and the lightest
// of the old ones, take an item here and there from random others, so that no step is left
// with the scraps. A batch stays empty only if no other has two items.
func (p problem) spread(patterns []pattern, batches int, rng *random.Source) []pattern {
	if extra := batches - countBatches(patterns); extra > 0 {
		patterns = append(patterns, pattern{copies: extra})
	}
	mean := p.total().tokens / int64(batches)
	takers := lightest(&patterns, 2*p.batchesPerStep(), max(1, mean-mean/8))

	// Neither side of a move may end up under the floor, which drops when donors run out.
	for _, floor := range []int64{mean - mean/8, mean / 2, 1} {
		floor = max(floor, 1)
		underfull := func() bool { return len(takers) > 0 && takers.Key() < floor }
		if !underfull() {
			break
		}
		donors := ints.Indices(len(patterns))
		random.Shuffle(rng, donors)
		for next := 0; next < len(donors) && underfull(); {
			donor, taker := int(donors[next]), takers.Value()
			moved := p.longestMovable(patterns[donor], patterns[taker], floor)
			if moved == none {
				next++
				continue
			}
			if single := detach(&patterns, donor); single != donor {
				donors, donor = append(donors, int32(single)), single
			}
			p.add(&patterns[taker], p.remove(&patterns[donor], moved))
			takers.Raise(patterns[taker].tokens)
		}
	}
	return patterns
}

// lightest detaches up to n of the lightest batches under a number of tokens.
func lightest(patterns *[]pattern, n int, under int64) (batches heap.Heap) {
	var light []keyed
	for i, b := range *patterns {
		if b.tokens < under {
			light = append(light, keyed{b.tokens, i})
		}
	}
	slices.SortStableFunc(light, func(a, b keyed) int { return cmp.Compare(a.key, b.key) })
	for _, b := range light {
		for range min((*patterns)[b.value].copies, n-len(batches)) {
			batches.Push(b.key, detach(patterns, b.value))
		}
	}
	return batches
}

// longestMovable returns the position of the longest item that fits the taker and leaves the
// donor so many tokens, or none.
func (p problem) longestMovable(donor, taker pattern, floor int64) int {
	best := none
	for i, k := range donor.kinds {
		item := p.kinds[k].load
		if donor.tokens-item.tokens >= floor && p.fits(taker.plus(item)) && (best == none || k > donor.kinds[best]) {
			best = i
		}
	}
	return best
}

// remix swaps items of nearly one length between batches wherever both still fit.
//
// Common lengths find new batch-mates in each epoch because items of a kind are assigned at
// random, but a length that occurs once would keep its company for ever. The sweep runs from
// short to long, so the room that one swap frees is at hand for the next.
func (p problem) remix(patterns []pattern, rng *random.Source) {
	const reach, common = 8, 64
	type slot struct{ kind, pattern, position int32 }
	var slots []slot
	for i, b := range patterns {
		for position, k := range b.kinds {
			if b.copies == 1 && p.kinds[k].count < common {
				slots = append(slots, slot{k, int32(i), int32(position)})
			}
		}
	}
	slices.SortFunc(slots, func(a, b slot) int {
		return int(cmp.Or(a.kind-b.kind, a.pattern-b.pattern, a.position-b.position))
	})

	for i := range slots {
		j := i + rng.Below(min(reach, len(slots)-i))
		a, b := &patterns[slots[i].pattern], &patterns[slots[j].pattern]
		x, y := &a.kinds[slots[i].position], &b.kinds[slots[j].position]
		change := p.kinds[*y].minus(p.kinds[*x].load)
		if a != b && p.fits(a.plus(change)) && p.fits(b.minus(change)) {
			a.load, b.load = a.plus(change), b.minus(change)
			*x, *y = *y, *x
			slots[i], slots[j] = slots[j], slots[i]
		}
	}
}
