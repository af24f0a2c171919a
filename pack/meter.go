package pack

import "slices"

// A meter measures any set of a step's rows as a batch. Every list of rows here ascends, so each
// row shares its prefix with the row before it in the list.
type meter struct {
	*Options
	clock    clock
	lengths  []int32
	whole    []load // of each row by itself
	prefixes prefixTable

	// sharesAll makes rows share even the prefixes that save no time, because nothing else fits.
	sharesAll bool
	work      int // counts the rows that have been looked at
}

func newMeter(lengths []int32, o *Options) *meter {
	m := &meter{Options: o, clock: o.clock(), lengths: lengths, prefixes: newPrefixTable(o.Prefixes)}
	m.whole = make([]load, len(lengths))
	for row, length := range lengths {
		m.whole[row] = o.loadOf(int(length))
		m.whole[row].cost += o.imageCost(int32(row), 0, int64(length))
	}
	return m
}

// A saving is what rows save by sharing.
type saving struct{ tokens, cost int64 }

func (a saving) plus(b saving) saving  { return saving{a.tokens + b.tokens, a.cost + b.cost} }
func (a saving) minus(b saving) saving { return saving{a.tokens - b.tokens, a.cost - b.cost} }

// A bulk is all that a batch's time depends on.
type bulk struct {
	whole  load // of the rows if they share nothing
	saved  saving
	widest int32 // the longest row
}

// A part is some rows, with their bulk.
type part struct {
	rows []int32
	bulk
}

// saving returns what row b saves by following row a, or nothing if either of them is none.
func (m *meter) saving(a, b int32) saving {
	if a == none || b == none {
		return saving{}
	}
	common := m.prefixes.common(a, b)
	if common == 0 {
		return saving{}
	}
	if gain := m.Cost.gain(int32(common), m.lengths[b], m.lengths[a]) + m.imageCost(b, 0, common); gain > 0 || m.sharesAll {
		return saving{common, gain}
	}
	return saving{}
}

func (m *meter) measure(rows []int32) (b bulk) {
	m.work += len(rows)
	before := int32(none)
	for _, row := range rows {
		if before == none || m.lengths[row] > m.lengths[b.widest] {
			b.widest = row
		}
		b.whole, b.saved, before = b.whole.plus(m.whole[row]), b.saved.plus(m.saving(before, row)), row
	}
	return b
}

// joined returns the bulk of two parts together. It looks at each row of the second part, and only
// at their neighbours in the first.
func (m *meter) joined(p, added *part) bulk {
	m.work += len(added.rows)
	switch {
	case len(p.rows) == 0:
		return added.bulk
	case len(added.rows) == 0:
		return p.bulk
	}
	b := bulk{p.whole.plus(added.whole), p.saved, p.widest}
	if m.lengths[added.widest] > m.lengths[b.widest] {
		b.widest = added.widest
	}
	if m.prefixes == nil {
		return b
	}
	latest := int32(none)
	for _, row := range added.rows {
		before, after := latest, int32(none)
		i, _ := slices.BinarySearch(p.rows, row)
		if i > 0 {
			before = max(before, p.rows[i-1])
		}
		if i < len(p.rows) {
			after = p.rows[i]
		}
		b.saved, latest = b.saved.plus(m.saving(before, row)).plus(m.saving(row, after)).minus(m.saving(before, after)), row
	}
	return b
}

// add joins a part to another, given their bulk together.
func (p *part) add(added *part, together bulk) {
	old := len(p.rows)
	p.rows, p.bulk = append(p.rows, added.rows...), together
	for i, j, to := old-1, len(added.rows)-1, len(p.rows)-1; j >= 0; to-- {
		if i >= 0 && p.rows[i] > added.rows[j] {
			p.rows[to], i = p.rows[i], i-1
		} else {
			p.rows[to], j = added.rows[j], j-1
		}
	}
}

// without returns what is left of a part once some of its rows are taken out.
func (m *meter) without(p *part, taken []int32) part {
	rows := make([]int32, 0, len(p.rows)-len(taken))
	for _, row := range p.rows {
		if len(taken) > 0 && row == taken[0] {
			taken = taken[1:]
		} else {
			rows = append(rows, row)
		}
	}
	return part{rows, m.measure(rows)}
}

// A price is the quickest way to run a batch.
type price struct {
	tokens, time int64
	shares       bool
}

// priceFrom prices a batch as if it were at least in the range of sizes with the given index.
func (m *meter) priceFrom(b bulk, least int) price {
	if m.Layout == LayoutPadded {
		b.whole = m.whole[b.widest].times(int(b.whole.samples))
	}
	if b.whole.samples > int64(m.MaxSamples) {
		return price{tokens: b.whole.tokens, time: never}
	}
	plain := price{b.whole.tokens, m.clock.time(b.whole.tokens, b.whole.cost, least), false}
	if b.saved.tokens == 0 {
		return plain
	}
	tokens := b.whole.tokens - b.saved.tokens
	shared := price{tokens, m.clock.time(tokens, b.whole.cost-b.saved.cost+m.Cost.segmented(tokens), least), true}
	if plain.time < never && plain.time <= shared.time {
		return plain
	}
	return shared
}

func (m *meter) price(b bulk) price { return m.priceFrom(b, 0) }
func (m *meter) time(b bulk) int64  { return m.priceFrom(b, 0).time }

// starts returns the first token that each row of a batch computes.
func (m *meter) starts(rows []int32) []int32 {
	starts := make([]int32, len(rows))
	if m.price(m.measure(rows)).shares {
		for i := 1; i < len(rows); i++ {
			starts[i] = int32(m.saving(rows[i-1], rows[i]).tokens)
		}
	}
	return starts
}
