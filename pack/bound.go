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

// minCutBatches is minBatches for items that may be cut, and so need only fit their rounds.
func (p problem) minCutBatches() int {
	o := *p.Options
	o.MaxTokens, o.MaxSamples = p.capacity(), p.Ranks*p.MaxSamples
	return problem{&o, p.kinds}.minBatches() * p.Ranks
}

// minStepTime returns a time that no step of these items can undercut, however they are cut: the
// least in which the ranks could do all the work, and the fetching that so short a time forces.
func (o *Options) minStepTime(items []item) int64 {
	var total int64
	for _, it := range items {
		total += it.cost
	}
	ranks := int64(o.Ranks)
	share := ints.CeilDiv(total, ranks)
	var long []item
	for _, it := range items {
		if it.samples == 1 && (it.cost > share || it.tokens > int64(o.MaxTokens)) {
			long = append(long, it)
		}
	}
	if len(long) == 0 || o.Cost.Fetch > o.Cost.Token || o.Cost.onlyWindowed() || total >= maxEpochCost/ranks {
		return share
	}
	return share + most(total-share, func(extra int64) bool {
		time, busy := share+extra-1, total
		for _, it := range long {
			fetched, ok := o.minFetched(it.tokens, time)
			if busy += o.Cost.Fetch * fetched; !ok || ints.CeilDiv(busy, ranks) > time {
				return true
			}
		}
		return false
	})
}

// minFetched returns the fewest tokens that ranks must fetch to compute a sample within a time,
// and whether they can at all.
//
// Call the end of a rank's last piece its reach. The rank pays Fetch for each token up to there,
// and for those that it holds their cost less Fetch. All tokens beyond one rank's reach are held by
// the ranks that reach further, so what those can do gives the least for each next reach.
func (o *Options) minFetched(length, time int64) (tokens int64, ok bool) {
	var spare int64 // of the ranks so far, after paying for their reach
	reach := length
	for ranks := int64(1); reach > 0; ranks++ {
		if ranks > int64(o.Ranks) || o.Cost.Fetch*reach > time {
			return 0, false
		}
		tokens, spare = tokens+reach, min(spare+time-o.Cost.Fetch*reach, o.Cost.of(length))
		reach = length - most(min(length, ranks*int64(o.MaxTokens)), func(held int64) bool {
			return o.Cost.between(length-held, length)-o.Cost.Fetch*held <= spare
		})
	}
	return tokens - length, true
}
