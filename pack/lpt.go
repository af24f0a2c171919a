package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/heap"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/random"
)

// A weight is the quantity that LPT evens out.
type weight func(load) int64

func byCost(l load) int64   { return l.cost }
func byTokens(l load) int64 { return l.tokens }

// bySquares is the attention terms of the cost.
func (o *Options) bySquares(l load) int64 {
	return l.cost - o.Cost.Token*l.tokens - o.Cost.Sample*l.samples
}

// An lpt shares items among batches, longest processing time first. It keeps its memory from
// one use to the next.
type lpt struct {
	bins        []bin
	assignments []assignment
	ready       heap.Heap // bins by weight
	full        heap.Heap // bins by tokens: too full for the last kind, though maybe not for the next
}

// A bin stands for all batches that have been given the same kinds so far. The two halves of a
// bin that splits share their history, so a history is a linked list of assignments.
type bin struct {
	load
	copies int
	last   int32
}

type assignment struct{ kind, previous int32 }

// distribute gives each item in turn to the lightest of the batches that have room for it. With
// the longest first this is Graham's LPT rule: the short items that come last level what
// the long ones left uneven. It reports whether all found room, as on tight budgets they
// seldom do.
func (d *lpt) distribute(p problem, batches int, order []int32, weigh weight) bool {
	d.bins = append(d.bins[:0], bin{copies: batches, last: none})
	d.assignments, d.ready, d.full = d.assignments[:0], d.ready[:0], d.full[:0]
	d.ready.Push(0, 0)
	for _, k := range order {
		item := p.kinds[k]
		for len(d.full) > 0 && d.full.Key()+item.tokens <= int64(p.MaxTokens) {
			b := d.full.Pop()
			d.ready.Push(weigh(d.bins[b].load), b)
		}
		for left := item.count; left > 0; {
			if len(d.ready) == 0 {
				return false
			}
			b := d.ready.Value()
			old := d.bins[b]
			grown := old.plus(item.load)
			if !p.fits(grown) {
				if d.ready.Pop(); grown.samples <= int64(p.MaxSamples) {
					d.full.Push(old.tokens, b)
				}
				continue
			}
			n := min(left, old.copies)
			left -= n
			d.assignments = append(d.assignments, assignment{k, old.last})
			d.bins[b] = bin{grown, n, int32(len(d.assignments) - 1)}
			d.ready.Raise(weigh(grown))
			if old.copies -= n; old.copies > 0 {
				d.bins = append(d.bins, old)
				d.ready.Push(weigh(old.load), len(d.bins)-1)
			}
		}
	}
	return true
}

// patterns returns the outcome of the last call of distribute.
func (d *lpt) patterns() []pattern {
	patterns := make([]pattern, len(d.bins))
	var kinds []int32
	for i, b := range d.bins {
		kinds = kinds[:0]
		for c := b.last; c != none; c = d.assignments[c].previous {
			kinds = append(kinds, d.assignments[c].kind)
		}
		patterns[i] = pattern{b.load, slices.Clone(kinds), b.copies}
	}
	return patterns
}

func (p problem) longestFirst() []int32 {
	order := ints.Indices(len(p.kinds))
	slices.Reverse(order)
	return order
}

// roughlyLongestFirst lets neighbouring kinds of nearly one length come in any order, so
// that each epoch's batches are different and hardly less even.
func (p problem) roughlyLongestFirst(rng *random.Source) []int32 {
	const maxRun, nearly = 8, 16 // within a sixteenth
	order := p.longestFirst()
	for rest := order; len(rest) > 0; {
		top, n := p.kinds[rest[0]].tokens, 1
		for n < min(maxRun, len(rest)) && p.kinds[rest[n]].tokens >= top-top/nearly {
			n++
		}
		random.Shuffle(rng, rest[:n])
		rest = rest[n:]
	}
	return order
}
