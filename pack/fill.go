package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

const (
	// pairTries is how many random pairs compete to close a batch.
	pairTries = 32
	// A pattern takes at most 1/repeatShare of the items left. What remains then keeps its
	// variety to the end, where exact fits are hardest to find.
	repeatShare = 256
	// minRepeats is the fewest copies worth making. With fewer, the same samples would
	// often meet again in the next epoch.
	minRepeats = 8
)

// A style is one way to fill batches. No style is best on all data.
type style struct {
	// ample is the room, in percent of the median item, above which a batch takes items at
	// random. Zero means never, and no pairs either, which is first-fit decreasing.
	ample int64
	// tolerance is the waste, in percent of the budget, at which one closing item is good
	// enough. Settling for one saves short items for the batches that need them.
	tolerance int64
	// shortest is the percentage of the items that fit, shortest first, from which a
	// closing pair draws its shorter one.
	shortest int
}

var (
	firstFitDecreasing = style{}

	// usualStyle nearly always reaches the lower bound if batches hold four items or more.
	usualStyle = style{250, 0, 100}
	// tightStyles are for batches of two or three.
	tightStyles = []style{{300, 0, 100}, {400, 2, 100}, {300, 8, 100}, {300, 12, 100}, {300, 8, 25}, {300, 12, 25}}
)

// fill packs all items into few batches, one pattern at a time. A pattern opens with the
// longest item left, which is the hardest to place, takes random items while room is ample,
// which keeps the remaining items varied, and closes with the one or two that fit best.
func (p problem) fill(how style) []pattern {
	f := filling{problem: p, style: how, remaining: newRemaining(p.kinds)}
	var patterns []pattern
	for f.remaining.size > 0 {
		f.open = pattern{kinds: f.open.kinds[:0]}
		f.place(f.remaining.longest(f.room()))
		if how != firstFitDecreasing {
			f.drawWhileAmple()
			f.closeWithPair()
		}
		for f.place(f.remaining.longest(f.room())) {
			continue
		}
		patterns = append(patterns, f.repeat())
	}
	return patterns
}

type filling struct {
	problem
	style
	remaining *remaining
	rng       random.Source // starts alike in every epoch
	sweep     random.Source // for draws that are spread over all lengths, so that batches come out alike
	open      pattern
}

func (f *filling) room() int64 { return int64(f.MaxTokens) - f.open.tokens }

// place moves an item of kind k from those remaining to the open pattern, if it can.
func (f *filling) place(k int32) bool { return k != none && f.placeMany(k, 1) }

func (f *filling) placeMany(k int32, n int) bool {
	if !f.fits(f.open.plus(f.kinds[k].times(n))) {
		return false
	}
	for range n {
		f.add(&f.open, k)
	}
	f.remaining.take(k, n)
	return true
}

// handful is how many items of a kind to take in one draw. Several are quicker, and mix as
// well if the kind is plentiful and they are a small part of the batch.
func (f *filling) handful(k int32) int {
	const several, plentiful, smallPart = 8, 512, 8
	if f.remaining.left[k] < plentiful || !f.fits(f.open.plus(f.kinds[k].times(several*smallPart))) {
		return 1
	}
	return several
}

func (f *filling) drawWhileAmple() {
	if f.remaining.size == 0 {
		return
	}
	median := f.kinds[f.remaining.nth(f.remaining.size/2)]
	for f.remaining.size > 0 && f.room() > f.ample*median.tokens/100 && f.open.samples+3*median.samples <= int64(f.MaxSamples) {
		// A draw must leave room for a median item, or the batch would be hard to close.
		limit := f.room() - median.tokens
		k := f.remaining.nth(f.sweep.Spaced(f.remaining.size))
		if f.kinds[k].tokens > limit {
			k = f.remaining.nth(f.sweep.Spaced(f.remaining.upTo(f.remaining.longest(limit))))
		}
		if f.kinds[k].tokens > limit || !f.placeMany(k, f.handful(k)) {
			return
		}
	}
}

// closeWithPair places two items if they leave less room than the best single one.
func (f *filling) closeWithPair() {
	room, single := f.room(), f.remaining.longest(f.room())
	if single == none {
		return
	}
	waste := room - f.kinds[single].tokens
	if waste <= f.tolerance*int64(f.MaxTokens)/100 {
		return
	}
	first, second := int32(none), int32(none)
	choices := ints.CeilDiv(f.remaining.upTo(f.remaining.longest(room/2))*f.shortest, 100)
	for try := 0; try < min(pairTries, 2*choices) && waste > 0; try++ {
		a := f.remaining.nth(f.rng.Below(choices))
		b := f.remaining.longest(room - f.kinds[a].tokens)
		if b == a && f.remaining.left[a] == 1 {
			if b = f.remaining.atOrBelow(a - 1); b == none {
				continue
			}
		}
		pair := f.kinds[a].plus(f.kinds[b].load)
		if room-pair.tokens < waste && f.fits(f.open.plus(pair)) {
			first, second, waste = a, b, room-pair.tokens
		}
	}
	f.place(first)
	f.place(second)
}

// repeat returns the open pattern with as many copies as the remaining items allow.
func (f *filling) repeat() pattern {
	kinds := slices.Clone(f.open.kinds)
	more := min(f.remaining.size/len(kinds)/repeatShare, f.remaining.left[kinds[0]])
	if more < minRepeats {
		return pattern{f.open.load, kinds, 1}
	}
	slices.Sort(kinds)
	uses := 0
	for i, k := range kinds {
		if uses++; i+1 == len(kinds) || kinds[i+1] != k {
			more, uses = min(more, f.remaining.left[k]/uses), 0
		}
	}
	if more < minRepeats {
		return pattern{f.open.load, kinds, 1}
	}
	for _, k := range kinds {
		f.remaining.take(k, more)
	}
	return pattern{f.open.load, kinds, 1 + more}
}
