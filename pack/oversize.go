package pack

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// An item over the budget of one batch is oversize. This file decides which items share a round
// with such an item. It looks at tokens only, so that the number of steps ignores the cost.

// roundSlack is the room, in thousandths, that a round with an oversize item keeps free. Ranks
// with the costly last tokens of a sample can then hold fewer. Tuned on the Mooncake and
// Wikipedia lengths.
const roundSlack = 20

// hasOversize reports whether any item is over the budget of a batch.
func (p problem) hasOversize() bool {
	return p.ContextParallel && slices.ContainsFunc(p.kinds, func(k kind) bool { return k.count > 0 && k.tokens > int64(p.MaxTokens) })
}

// A scale gives each item a size, such that any items whose sizes add up to at most the capacity
// of a round can be laid end to end over its ranks. Without MaxSamples, size is tokens.
type scale struct{ least, multiple, most int64 }

// scale keeps MaxSamples from binding first. A batch that is closed for its samples has a piece
// of an item at one end and no room for the next, so it holds some number of whole items. Sizes
// are raised until those would fill it.
func (p problem) scale(capacity int64) scale {
	largest := slices.MaxFunc(p.kinds, func(a, b kind) int { return int(a.samples - b.samples) }).samples
	budget, whole := int64(p.MaxTokens), int64(p.MaxSamples)/largest-1
	switch {
	case p.total().samples <= int64(p.MaxSamples):
		return scale{1, 1, capacity}
	case whole == 0:
		return scale{1, budget, capacity} // each item has its ranks to itself
	}
	return scale{ints.CeilDiv(budget, whole), 1, capacity}
}

// size is at most the capacity, since an item that has a round to itself always fits.
func (s scale) size(item load) int64 {
	return min(max(ints.CeilDiv(item.tokens, s.multiple)*s.multiple, s.least), s.most)
}

func (o *Options) looseCapacity() int64 {
	return int64(o.capacity()) - perMille(int64(o.capacity()), roundSlack)
}

// byRound returns the problem whose batches are whole rounds of some capacity.
func (p problem) byRound(capacity int64) problem {
	o, scale := *p.Options, p.scale(capacity)
	o.Ranks, o.MaxTokens, o.MaxSamples = 1, int(capacity), math.MaxInt32
	rounds := problem{&o, slices.Clone(p.kinds)}
	for k := range rounds.kinds {
		rounds.kinds[k].tokens = scale.size(rounds.kinds[k].load)
	}
	return rounds
}

// planOversize plans a shuffled epoch in which some items are oversize. They are gathered in as
// few steps as will hold them. There each rank has much to do, so a sample is cut into few pieces,
// and the other steps are planned as ever and need not communicate.
func planOversize(c *histogram) (*epoch, error) {
	rng := random.Source(c.Seed).Fork(c.Epoch)
	byKind := fillBuckets(c, rng.Fork(streamItems))
	long, tight, short := c.setApartOversize()

	s, err := long.schedule(tight, rng.Fork(streamRounds))
	if err != nil {
		return nil, err
	}
	e := c.packEachRound(s.assign(buckets{slices.Clone(byKind.items), byKind.starts}))
	if short.items() == 0 {
		return e, nil
	}

	if s, err = short.schedule(short.fewestBatches(), rng.Fork(streamBatches)); err != nil {
		return nil, err
	}
	for k, taken := range long.kinds {
		byKind.starts[k] += int32(taken.count)
	}
	return interleave(e, s.assign(byKind), rng.Fork(streamSteps)), nil
}

// setApartOversize packs the oversize items into the rounds of whole steps, and fills those up with
// the longest of the others. The rest are short, unless they are too few for a step of their own.
func (p problem) setApartOversize() (long problem, tight []pattern, short problem) {
	long, short = p.byRound(p.looseCapacity()), problem{p.Options, slices.Clone(p.kinds)}
	others := slices.Clone(long.kinds)
	for k, kind := range p.kinds {
		if kind.tokens > int64(p.MaxTokens) {
			others[k].count = 0
		} else {
			long.kinds[k].count = 0
		}
	}
	for _, round := range long.fewestBatches() {
		for range round.copies {
			tight = append(tight, pattern{round.load, slices.Clone(round.kinds), 1})
		}
	}
	for len(tight)%p.Accum != 0 {
		tight = append(tight, pattern{copies: 1})
	}

	f := filling{problem: long, remaining: newRemaining(others)}
	for i := range tight {
		f.open = tight[i]
		for k := f.remaining.longest(f.room()); f.place(k); k = f.remaining.longest(f.room()) {
			long.kinds[k].count++
		}
		tight[i] = f.open
	}
	for k := range short.kinds {
		short.kinds[k].count -= long.kinds[k].count
	}
	if short.total().tokens/int64(p.Accum) >= int64(p.capacity()) {
		long.DropLast = false // these steps are whole
		return long, tight, short
	}

	// Slack is not worth a second step.
	if long = p.byRound(int64(p.capacity())); countBatches(long.fewestBatches()) > p.Accum {
		long = p.byRound(p.looseCapacity())
	}
	return long, long.fewestBatches(), problem{}
}

// packEachRound turns an epoch whose batches are rounds into one with a batch for each rank.
func (c *histogram) packEachRound(rounds *epoch) *epoch {
	q := queue{problem: problem{c.Options, slices.Clone(c.kinds)}, items: rounds.items}
	for k := range q.kinds {
		q.kinds[k].count = rounds.kinds[k].count
	}
	for _, item := range q.items {
		q.kindOf = append(q.kindOf, c.kindOf(c.keys[item]))
	}
	cuts := make([]int, len(rounds.offsets))
	for i, offset := range rounds.offsets {
		cuts[i] = int(offset)
	}
	return q.balance(cuts)
}

// interleave returns the steps of two epochs in random order.
func interleave(a, b *epoch, rng random.Source) *epoch {
	e := &epoch{problem: problem{a.Options, slices.Clone(a.kinds)}, offsets: []int32{0}}
	for k := range e.kinds {
		e.kinds[k].count += b.kinds[k].count
	}
	size, first := e.batchesPerStep(), e.steps(len(a.offsets)-1)
	order := ints.Indices(first + e.steps(len(b.offsets)-1))
	random.Shuffle(&rng, order)
	for _, i := range order {
		from, step := a, int(i)
		if step >= first {
			from, step = b, step-first
		}
		for batch := step * size; batch < (step+1)*size; batch++ {
			low, high := from.offsets[batch], from.offsets[batch+1]
			e.items, e.lengths = append(e.items, from.items[low:high]...), append(e.lengths, from.lengths[low:high]...)
			e.offsets = append(e.offsets, int32(len(e.items)))
		}
	}
	return e
}

// oversizeRun returns the end of the longest run from low that fits a round once items are cut,
// and reports whether one of them is oversize.
func (q *queue) oversizeRun(low int) (high int, ok bool) {
	if !q.oversize {
		return low, false
	}
	var size int64
	loose := low + 1
	for high = low; high < len(q.items); high++ {
		if size += q.sizes.size(q.load(high, high+1)); size > int64(q.capacity()) {
			high = loose // only the last run gives up its slack, to save a round
			break
		}
		if size <= q.looseCapacity() {
			loose = high + 1
		}
	}
	return high, q.kinds[slices.Max(q.kindOf[low:high])].tokens > int64(q.MaxTokens)
}

// fitsCut reports whether the items fit a round once they are cut.
func (r *run) fitsCut() bool {
	var size int64
	for _, k := range r.kinds {
		size += r.sizes.size(k.load) * int64(k.count)
	}
	return size <= int64(r.capacity())
}

// boundToBeCut reports whether the longest item is so far over a rank's share of the round that
// evening out whole items would be wasted work.
func (r *run) boundToBeCut() bool {
	if !r.ContextParallel || len(r.kinds) == 0 {
		return false
	}
	longest, share := r.kinds[len(r.kinds)-1], r.total().cost/int64(r.Ranks)
	return longest.count > 0 && longest.cost-share > perMille(longest.cost, packingGain)
}

// heaped puts all items in the first batch, for a round that [cutRounds] will have to cut.
func (r *run) heaped() []pattern {
	patterns := slices.Repeat([]pattern{{copies: 1}}, r.Ranks)
	for k := range r.kinds {
		r.add(&patterns[0], int32(k))
	}
	return patterns
}
