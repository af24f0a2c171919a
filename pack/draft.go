package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// A draft is a step's batches while they are being chosen.
type draft struct {
	*stepSearch
	accum   int
	batches []draftBatch // by rank, and then by micro-batch
	times   []int64      // of each rank
}

type draftBatch struct {
	part
	price
	items []*part
}

func (s *stepSearch) newDraft(accum int) *draft {
	d := &draft{s, accum, make([]draftBatch, s.Ranks*accum), make([]int64, s.Ranks)}
	for b := range d.batches {
		d.reprice(b)
	}
	return d
}

func (d *draft) time() int64      { return slices.Max(d.times) }
func (d *draft) rankOf(b int) int { return b / d.accum }

// isBetter compares a draft with an earlier one. Without Sizes, fewer batches come first. With Sizes
// a trifling gain does not count, or long samples would be heaped into enormous batches for it.
func (d *draft) isBetter(earlier *draft) bool {
	if d.Sizes == nil && d.accum != earlier.accum {
		return d.accum < earlier.accum
	}
	return d.time() < earlier.time()-earlier.time()/closeEnough
}

// isWorthDividing compares a draft of single rows with one that keeps groups whole.
func (d *draft) isWorthDividing(whole *draft) bool {
	if d.Sizes == nil && d.accum != whole.accum {
		return d.accum < whole.accum && d.time() < whole.time()+perMille(whole.time(), divideGain)
	}
	return d.time() < whole.time()-perMille(whole.time(), divideGain) || d.time() <= whole.time() && d.fillers() < whole.fillers()
}

func (d *draft) fillers() int { return max(len(d.batches)-len(d.items), 0) }

// reprice brings the times up to date after a change to batch b.
func (d *draft) reprice(b int) {
	batch := &d.batches[b]
	p := d.price(batch.bulk)
	d.times[d.rankOf(b)] += p.time - batch.time
	batch.price = p
}

// put adds some items to batch b. The part holds all their rows.
func (d *draft) put(b int, rows *part, items []part) {
	batch := &d.batches[b]
	batch.add(rows, d.joined(&batch.part, rows))
	for i := range items {
		batch.items = append(batch.items, &items[i])
	}
	d.reprice(b)
}

// complete leaves no batch empty. An empty batch takes an item from a batch that has several, and
// becomes filler if no batch has. It reports whether every batch is within the budget.
func (d *draft) complete() bool {
	for b := range d.batches {
		if len(d.batches[b].rows) > 0 {
			continue
		}
		if donor := d.donorFor(b); donor == none {
			d.put(b, d.filler, nil)
		} else if !d.feed(b, donor) {
			return false
		}
	}
	return true
}

// donorFor returns the slowest batch that can spare an item, on the rank of batch b if possible.
func (d *draft) donorFor(b int) int {
	own := d.rankOf(b) * d.accum
	for _, among := range [][2]int{{own, own + d.accum}, {0, len(d.batches)}} {
		donor, slowest := none, int64(-1)
		for other := among[0]; other < among[1]; other++ {
			if time := d.times[d.rankOf(other)] + d.batches[other].time; len(d.batches[other].items) > 1 && time > slowest {
				donor, slowest = other, time
			}
		}
		if donor != none {
			return donor
		}
	}
	return none
}

// feed moves the best of a few items to an empty batch, and reports whether one could be moved.
func (d *draft) feed(b, donor int) bool {
	const tried = 8
	items, empty := d.batches[donor].items, remainder{}
	best, bestTime := remainder{}, int64(never)
	for i := range min(tried, len(items)) {
		r := d.remainderOf(donor, (len(items)-1)*i/(min(tried, len(items))-1))
		if time := d.timeAfter(donor, b, &r, &empty); time < bestTime {
			best, bestTime = r, time
		}
	}
	if bestTime < never {
		d.exchange(donor, b, &best, &empty)
	}
	return bestTime < never
}

// plan lists each rank's slowest batch first, so that the batches of a round are alike.
func (d *draft) plan() *Plan {
	p := &Plan{Ranks: d.Ranks, Accum: d.accum, Offsets: []int32{0}}
	for own := range slices.Chunk(d.batches, d.accum) {
		slices.SortStableFunc(own, func(a, b draftBatch) int { return cmp.Compare(b.time, a.time) })
	}
	s := &p.Summary
	var area, busy int64
	for number := range d.batches {
		batch := &d.batches[number%d.Ranks*d.accum+number/d.Ranks]
		rows, starts := batch.rows, d.starts(batch.rows)
		if d.Prefixes != nil {
			p.Starts = append(p.Starts, starts...)
		} else if d.grouped() {
			rows = d.byGroup(rows)
		}
		isFiller := len(batch.items) == 0
		for i, row := range rows {
			length := d.lengths[row] - starts[i]
			if p.Samples, p.Lengths = append(p.Samples, row), append(p.Lengths, length); !isFiller {
				s.Samples, s.Tokens, s.SharedTokens = s.Samples+1, s.Tokens+int64(length), s.SharedTokens+int64(starts[i])
			}
		}
		if p.Offsets = append(p.Offsets, int32(len(p.Samples))); isFiller {
			p.Filler = append(p.Filler, int32(number))
		} else {
			area, busy = area+batch.tokens, busy+batch.time
		}
	}
	s.Steps, s.MinSteps, s.FillerBatches, s.Time = 1, 1, len(p.Filler), d.time()
	s.Fill = float64(s.Tokens) / float64(len(d.batches)) / float64(d.MaxTokens)
	s.Busy = float64(busy) / float64(max(s.Time, 1)) / float64(d.Ranks)
	if d.Layout == LayoutPadded {
		s.Padding = float64(area-s.Tokens) / float64(area)
	}
	return p
}

// byGroup returns ascending rows in an order that makes the rows of each group adjacent.
func (o *Options) byGroup(rows []int32) []int32 {
	if o.Groups == nil {
		return rows
	}
	return slices.SortedStableFunc(slices.Values(rows), func(a, b int32) int { return cmp.Compare(o.Groups[a], o.Groups[b]) })
}

// deal gives each run of items, from the slowest, to the quickest rank that has an empty batch.
// If accum is 0, each rank gets as few batches as will hold the runs.
func (s *stepSearch) deal(runs []lineRun, accum int) *draft {
	d := s.newDraft(cmp.Or(accum, ints.CeilDiv(len(runs), s.Ranks)))
	slices.SortStableFunc(runs, func(a, b lineRun) int { return cmp.Compare(b.time, a.time) })
	ranks, used := d.rankQueue(), make([]int, s.Ranks)
	for i := range runs {
		rank := ranks.Pop()
		d.put(rank*d.accum+used[rank], &runs[i].part, runs[i].items)
		if used[rank]++; used[rank] < d.accum {
			ranks.PushOrdered(d.times[rank], int32(rank))
		}
	}
	if !d.complete() {
		return nil
	}
	return d
}
