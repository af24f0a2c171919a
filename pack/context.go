package pack

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/internal/parallel"
)

// cutRounds is the stage of context parallelism. It takes an epoch of whole items, in which the
// batches of a round may be over budget, and cuts items in the rounds that need it.
func cutRounds(c *histogram, e *epoch) (*Plan, cutTotals) {
	rows := c.rowsOf(e.items, e.lengths)
	filler, _ := c.itemOf(c.rowsOf([]int32{c.shortest()}, []int32{int32(c.kinds[0].length)}), 0, nil)
	size := e.batchesPerStep()
	parts := parallel.Map(parallel.Split(e.steps(len(e.offsets)-1), 1), func(steps parallel.Span) *stepWriter {
		w := &stepWriter{cutter: cutter{Options: e.Options}, numbers: e.items, rows: rows, filler: filler}
		w.plan.grow(int(rows.Offsets[e.offsets[steps.High*size]]-rows.Offsets[e.offsets[steps.Low*size]]) + 2*size*(steps.High-steps.Low))
		for step := steps.Low; step < steps.High; step++ {
			w.step(e.offsets[step*size : (step+1)*size+1])
		}
		return w
	})

	p := &Plan{Ranks: e.Ranks, Accum: e.Accum, Offsets: []int32{0}}
	p.grow(len(rows.Samples) + 2*len(e.offsets))
	var sum cutTotals
	for _, w := range parts {
		for _, b := range w.plan.Filler {
			p.Filler = append(p.Filler, int32(len(p.Fetched))+b)
		}
		for _, end := range w.plan.Offsets {
			p.Offsets = append(p.Offsets, int32(len(p.Samples))+end)
		}
		p.Samples, p.Starts = append(p.Samples, w.plan.Samples...), append(p.Starts, w.plan.Starts...)
		p.Lengths, p.Fetched = append(p.Lengths, w.plan.Lengths...), append(p.Fetched, w.plan.Fetched...)
		sum = cutTotals{sum.time + w.time, sum.minTime + w.minTime, sum.cutSamples + w.cutSamples}
	}
	return p, sum
}

// cutTotals are what the summary needs to know of the cuts.
type cutTotals struct {
	time, minTime int64
	cutSamples    int
}

// rowsOf returns a plan that has each of some items as a batch.
func (c *histogram) rowsOf(items, lengths []int32) *Plan {
	p := &Plan{Samples: slices.Clone(items), Lengths: lengths, Offsets: ints.Indices(len(items) + 1)}
	c.unfold(p)
	return p
}

// A stepWriter cuts and writes out consecutive steps.
type stepWriter struct {
	cutter
	cutTotals
	numbers []int32 // of the epoch's items, in its order
	rows    *Plan   // batch i has the rows of the i-th of them
	filler  item
	memory  []segment
	plan    Plan // without the first offset
}

// step takes the offsets of a step's batches among the epoch's items.
func (w *stepWriter) step(offsets []int32) {
	w.items, w.memory = w.items[:0], w.memory[:0]
	for i := offsets[0]; i < offsets[len(offsets)-1]; i++ {
		var it item
		it, w.memory = w.itemOf(w.rows, int(i), w.memory)
		w.items = append(w.items, it)
	}
	rounds := w.cutWhereNeeded(slices.Collect(slices.Chunk(w.wholeBatches(offsets), w.Ranks)))
	w.time, w.minTime = w.time+stepTime(rounds), w.minTime+w.minStepTime(w.items)
	for _, r := range rounds {
		w.write(r, w.numbers[offsets[0]:])
	}
}

func (w *stepWriter) wholeBatches(offsets []int32) round {
	pieces, batches := make([]piece, len(w.items)), make(round, len(offsets)-1)
	for i, it := range w.items {
		pieces[i] = piece{i, span{0, it.tokens}}
	}
	for b := range batches {
		batches[b] = w.batchOf(pieces[offsets[b]-offsets[0] : offsets[b+1]-offsets[0]])
	}
	return batches
}

func (w *stepWriter) write(r round, numbers []int32) {
	p := &w.plan
	var cut []segment
	for _, b := range r {
		if len(b.pieces) == 0 {
			w.writeFiller(r)
		}
		if w.DivideGroups { // so that two runs of one group are adjacent
			slices.SortStableFunc(b.pieces, func(x, y piece) int { return int(numbers[x.item] - numbers[y.item]) })
		}
		for _, piece := range b.pieces {
			it := &w.items[piece.item]
			p.appendSpan(it, piece.span)
			if row := it.rows[it.holder(piece.from)]; piece.from > row.offset && !slices.Contains(cut, row) {
				cut = append(cut, row)
			}
		}
		p.Offsets, p.Fetched = append(p.Offsets, int32(len(p.Samples))), append(p.Fetched, b.fetched)
	}
	w.cutSamples += len(cut)
}

// writeFiller repeats the shortest item, or only its first token if all of it would not fit or
// would keep the round waiting.
func (w *stepWriter) writeFiller(r round) {
	p := &w.plan
	p.Filler = append(p.Filler, int32(len(p.Fetched)))
	if w.fits(w.filler.load) && (w.filler.cost <= r.time() || !r.communicates()) {
		p.appendSpan(&w.filler, span{0, w.filler.tokens})
	} else {
		p.appendSpan(&item{rows: w.filler.rows[:1]}, span{0, 1})
	}
}

// grow makes room for so many more entries.
func (p *Plan) grow(n int) {
	p.Samples, p.Starts, p.Lengths = slices.Grow(p.Samples, n), slices.Grow(p.Starts, n), slices.Grow(p.Lengths, n)
}

func (p *Plan) appendSpan(it *item, s span) {
	for _, row := range it.rows[it.holder(s.from):it.begun(s.to)] {
		start, stop := row.at(max(s.from, row.offset)), row.at(min(s.to, row.end()))
		p.Samples, p.Starts, p.Lengths = append(p.Samples, row.row), append(p.Starts, row.origin+int32(start)), append(p.Lengths, int32(stop-start))
	}
}
