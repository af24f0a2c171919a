package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// A weight is the quantity that a deal evens out.
type weight func(load) int64

func byCost(l load) int64   { return l.cost }
func byTokens(l load) int64 { return l.tokens }

// bySquares is the attention terms of the cost.
func (o *Options) bySquares(l load) int64 {
	return l.cost - o.Cost.Token*l.tokens - o.Cost.Sample*l.samples
}

// A dealer shares items among batches. It keeps its memory from one deal to the next.
type dealer struct {
	hands []hand
	cards []card
	ready heap // hands by weight
	full  heap // hands by tokens: too full for the last kind, though maybe not for the next
}

// A hand stands for all batches that have been dealt the same kinds so far. A hand that
// splits shares its history with its twin, so a history is a linked list of cards.
type hand struct {
	load
	copies int
	last   int32
}

type card struct{ kind, previous int32 }

// deal gives each item in turn to the lightest of the batches that have room for it. With
// the longest first this is Graham's LPT rule: the short items that come last level what
// the long ones left uneven. It reports whether all found room, as on tight budgets they
// seldom do.
func (d *dealer) deal(p problem, batches int, order []int32, weigh weight) bool {
	d.hands = append(d.hands[:0], hand{copies: batches, last: none})
	d.cards, d.ready, d.full = d.cards[:0], append(d.ready[:0], keyed{}), d.full[:0]
	for _, k := range order {
		item := p.kinds[k]
		for len(d.full) > 0 && d.full[0].key+item.tokens <= int64(p.MaxTokens) {
			h := d.full.pop()
			d.ready.push(weigh(d.hands[h].load), h)
		}
		for left := item.count; left > 0; {
			if len(d.ready) == 0 {
				return false
			}
			h := d.ready[0].value
			old := d.hands[h]
			grown := old.plus(item.load)
			if !p.fits(grown) {
				if d.ready.pop(); grown.samples <= int64(p.MaxSamples) {
					d.full.push(old.tokens, h)
				}
				continue
			}
			n := min(left, old.copies)
			left -= n
			d.cards = append(d.cards, card{k, old.last})
			d.hands[h] = hand{grown, n, int32(len(d.cards) - 1)}
			d.ready.raise(weigh(grown))
			if old.copies -= n; old.copies > 0 {
				d.hands = append(d.hands, old)
				d.ready.push(weigh(old.load), len(d.hands)-1)
			}
		}
	}
	return true
}

// patterns returns the outcome of the last deal.
func (d *dealer) patterns() []pattern {
	patterns := make([]pattern, len(d.hands))
	var kinds []int32
	for i, h := range d.hands {
		kinds = kinds[:0]
		for c := h.last; c != none; c = d.cards[c].previous {
			kinds = append(kinds, d.cards[c].kind)
		}
		patterns[i] = pattern{h.load, slices.Clone(kinds), h.copies}
	}
	return patterns
}

func (p problem) longestFirst() []int32 {
	order := ints.Indices(len(p.kinds))
	slices.Reverse(order)
	return order
}

// roughlyLongestFirst lets neighbouring kinds of nearly one length come in any order, so
// that each epoch's deal is different and hardly less even.
func (p problem) roughlyLongestFirst(rng *random) []int32 {
	const maxRun, nearly = 8, 16 // within a sixteenth
	order := p.longestFirst()
	for rest := order; len(rest) > 0; {
		top, n := p.kinds[rest[0]].tokens, 1
		for n < min(maxRun, len(rest)) && p.kinds[rest[n]].tokens >= top-top/nearly {
			n++
		}
		shuffle(rng, rest[:n])
		rest = rest[n:]
	}
	return order
}
