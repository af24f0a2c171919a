package memory

import (
	"cmp"
	"slices"
)

// Each probe is timed once, on a clock that other programs disturb. Every figure that comes from
// the clock is therefore held between limits within which a wrong figure costs little. The ratios
// are in thousandths.
const (
	thousand = 1000
	// Recomputing every layer adds at most a forward pass, which is a third of the work. It adds
	// less where the head is a large part of the model, and more where the weights are frozen.
	leastPrice, usualPrice, mostPrice = 150, 280, 450
	// On a CPU, each doubling of a large batch slows a token down, through cache misses and page
	// faults. These figures were tuned on a Qwen3 of width 256, on one thread.
	leastPerDoubling, mostPerDoubling = 15, 50
	// The slowdown begins beyond the largest timed probe, but not below this many tokens, and is
	// modelled for this many doublings.
	leastSlowed, mostDoublings = 1024, 4
	// The overhead of a batch in tokens, where it was not timed, and its limits.
	usualCPUOverhead, usualGPUOverhead, leastOverhead, mostOverhead = 64, 1024, 8, 1 << 14
	// A GPU hides much of a batch's overhead behind its work, but at least this part is counted.
	leastUnhidden = 125
)

// A timing models the time of a batch.
type timing struct {
	overhead    int64 // in tokens
	price       int64 // what recomputing every layer adds
	fastest     int64 // the tokens beyond which a CPU slows down, or 0 if the device does not
	perDoubling int64
}

func newTiming(profile Profile, opts Options) timing {
	t := timing{overhead: usualGPUOverhead, price: usualPrice}
	if opts.OnCPU {
		t.overhead = usualCPUOverhead
	}
	kept := quickest(profile.Probes, 0)
	if len(kept) < 2 {
		return t
	}
	small, middle, large := kept[0], kept[len(kept)-2], kept[len(kept)-1]
	// On a CPU the measuring itself adds a constant to each probe, so only differences count.
	idle := opts.IdleNanos
	if !opts.OnCPU {
		small = kept[max(slices.IndexFunc(kept, func(p Probe) bool { return p.Tokens*2 > large.Tokens })-1, 0)]
	}
	nanos, tokens := max(large.Nanos-small.Nanos, 1), large.Tokens-small.Tokens
	if !opts.OnCPU {
		idle = within(large.Nanos-ratio(nanos, large.Tokens, tokens), ratio(idle, leastUnhidden, thousand), idle)
	}
	t.overhead = within(ratio(idle, tokens, nanos), leastOverhead, mostOverhead)

	if opts.OnCPU {
		t.fastest, t.perDoubling = max(large.Tokens, leastSlowed), leastPerDoubling
		if middle.Tokens >= 2*small.Tokens && large.Tokens >= 2*middle.Tokens {
			expected := ratio(max(middle.Nanos-small.Nanos, 1), tokens, middle.Tokens-small.Tokens)
			rise := (ratio(nanos, thousand, expected) - thousand) / doublings(middle.Tokens, large.Tokens)
			t.perDoubling = within(rise, leastPerDoubling, mostPerDoubling)
		}
	}
	if recomputed := quickest(profile.Probes, profile.Recomputable); profile.Recomputable > 0 && len(recomputed) > 0 {
		if probe := recomputed[len(recomputed)-1]; probe.Tokens*2 >= large.Tokens {
			expected := ratio(large.Nanos, probe.Tokens, large.Tokens)
			t.price = within(ratio(probe.Nanos, thousand, expected)-thousand, leastPrice, mostPrice)
		}
	}
	return t
}

// quickest returns the quickest timed probe of each size that recomputed so many layers, by size.
func quickest(probes []Probe, recomputed int) []Probe {
	probes = slices.DeleteFunc(slices.Clone(probes), func(p Probe) bool { return p.Nanos == 0 || p.Recomputed != recomputed })
	slices.SortFunc(probes, func(a, b Probe) int { return cmp.Or(cmp.Compare(a.Tokens, b.Tokens), cmp.Compare(a.Nanos, b.Nanos)) })
	return slices.CompactFunc(probes, func(a, b Probe) bool { return a.Tokens == b.Tokens })
}

// breaks returns the sizes, below the largest that is wanted, after which a token gets slower.
func (t timing) breaks(wanted int64) (sizes []int64) {
	for size := t.fastest; size > 0 && size < wanted && len(sizes) < mostDoublings; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

func (t timing) slowdown(tokens int64, recomputed, layers int) int64 {
	caches := thousand + t.perDoubling*min(doublings(t.fastest, tokens), mostDoublings)
	return caches * (thousand + ratio(t.price, int64(recomputed), int64(layers))) / thousand
}

// doublings returns how often a size must double to reach another, or 0 if the size is 0.
func doublings(from, to int64) (n int64) {
	for ; 0 < from && from < to; from *= 2 {
		n++
	}
	return n
}

func within(n, least, most int64) int64 { return min(max(n, least), most) }
