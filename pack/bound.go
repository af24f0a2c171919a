package pack

import "github.com/lockstep/lockstep/internal/ints"

// minBatches returns a number of batches that no packing can undercut.
func (p problem) minBatches() int {
	if p.Layout == LayoutPadded {
		return p.minRectangles()
	}
	total, budget := p.total(), int64(p.MaxTokens)
	bound := max(ints.CeilDiv(total.tokens, budget), ints.CeilDiv(total.samples, int64(p.MaxSamples)))

	// The rest are dual feasible functions (Fekete and Schepers, 2001): ways to re-measure
	// items under which whatever fitted a batch still fits.

	// An item that leaves less than ε of room counts as a whole batch, and one shorter than
	// ε as nothing. Try each length up to half the budget as ε.
	sum, long := total.tokens, len(p.kinds)-1
	for _, short := range p.kinds {
		epsilon := min(short.tokens, (budget+1)/2)
		for ; long >= 0 && p.kinds[long].tokens > budget-epsilon; long-- {
			sum += (budget - p.kinds[long].tokens) * int64(p.kinds[long].count)
		}
		bound = max(bound, ints.CeilDiv(sum, budget))
		if epsilon < short.tokens {
			break
		}
		sum -= short.tokens * int64(short.count)
	}

	// An item longer than j/(n+1) of the budget counts as j/n of a batch.
	for n := int64(1); n <= 16; n++ {
		var shares int64
		for _, k := range p.kinds {
			shares += (k.tokens*(n+1) - 1) / budget * int64(k.count)
		}
		bound = max(bound, ints.CeilDiv(shares, n))
	}
	return int(bound)
}
