package offload

import "slices"

// A ledger counts the bytes that an iteration moves, as gaps are dropped and kept.
//
// Each dropped gap costs a load, unless the gap is dead. A version costs one store if any of its
// live gaps is dropped, because the first eviction writes it back and later ones find it unchanged.
type ledger struct {
	gaps    []gap
	chunks  []group
	dropped []int32 // by version, the number of its live gaps that are dropped
	moved   int64
}

// newLedger returns the ledger in which every gap is kept.
func (p *problem) newLedger() ledger {
	return ledger{gaps: p.gaps, chunks: p.chunks, dropped: make([]int32, p.versions)}
}

func (l *ledger) clone() ledger { return ledger{l.gaps, l.chunks, slices.Clone(l.dropped), l.moved} }

// transfers returns how many loads and stores it would add to drop a gap that is kept.
func (l *ledger) transfers(gap int) int64 {
	switch g := &l.gaps[gap]; {
	case g.dead:
		return 0
	case g.version != unwritten && l.dropped[g.version] == 0:
		return 2
	}
	return 1
}

// book records that a gap is dropped or, if the sign is -1, that it is kept again.
// It returns how many loads and stores that adds or saves.
func (l *ledger) book(gap int, sign int64) (transfers int64) {
	g := &l.gaps[gap]
	transfers = l.transfers(gap)
	if g.version != unwritten && !g.dead {
		l.dropped[g.version] += int32(sign)
		transfers = max(transfers, l.transfers(gap)) // the store belongs to the only dropped gap
	}
	l.moved += sign * transfers * l.chunks[g.chunk].bytes
	return transfers
}
