package memory

import (
	"math/bits"
	"slices"
)

// huge is more than any budget. Results stop there, so that a few of them can be added safely.
const huge = 1 << 56

// The backward pass of a layer holds its attention scores, or its copied keys, and up to two
// gradients of the same size.
const copiesInBackward = 3

// A probe may need this many thousandths of its bound, since allocators round each tensor's size.
const tolerance = 1020

// A bound gives the most memory that a batch can need.
type bound struct {
	Profile
	knowsPairs             bool
	pairBytes, sampleBytes []int64 // for each layer
}

func newBound(p Profile) bound {
	b := bound{Profile: p}
	var largest int64
	for _, few := range p.Probes {
		for _, many := range p.Probes {
			isContrast := few.Tokens == many.Tokens && few.Recomputed == many.Recomputed &&
				few.Samples < many.Samples && few.Pairs > many.Pairs && few.Positions == 0
			if isContrast && few.Tokens > largest {
				largest, b.knowsPairs = few.Tokens, true
				b.pairBytes, b.sampleBytes = contrast(few, many)
			}
		}
	}
	// A contrast of whole peaks would take a difference in prefetched weights for attention scores.
	if len(p.Probes[0].Layers) == 0 {
		b.knowsPairs, b.pairBytes = true, slices.Repeat([]int64{p.PairBytes}, int(p.Depth)+1)
	}
	if b.knowsPairs {
		b.Probes = slices.DeleteFunc(slices.Clone(p.Probes), b.isContradicted)
	}
	return b
}

// isContradicted reports whether a larger probe has exceeded the bound that one probe gives. The
// model then computes a larger batch in another way, such as by another kernel.
func (b bound) isContradicted(probe Probe) bool {
	alone := b
	alone.Probes = []Probe{probe}
	return slices.ContainsFunc(b.Probes, func(larger Probe) bool {
		return larger.Tokens > probe.Tokens &&
			larger.Peak > ratio(alone.peak(larger.Batch, larger.Recomputed), tolerance, thousand)
	})
}

// contrast returns each layer's bytes for a pair of tokens and for a sample. Less than a byte for
// each pair is a stray difference, and not attention scores.
func contrast(few, many Probe) (pairBytes, sampleBytes []int64) {
	long, short := few.Layers, many.Layers
	for i := range long {
		bytes, pairs := long[i]-short[i], few.Pairs-many.Pairs
		if bytes < pairs {
			bytes = 0
		}
		pairBytes = append(pairBytes, (bytes+pairs-1)/pairs)
		sampleBytes = append(sampleBytes, max(short[i]-long[i], 0)/(many.Samples-few.Samples))
	}
	return pairBytes, sampleBytes
}

// peak returns the most bytes that a batch needs if it recomputes so many layers.
func (b bound) peak(batch Batch, recomputed int) int64 {
	least := int64(huge)
	for _, probe := range b.Probes {
		bytes := b.scaled(probe.Peak, probe, batch) +
			b.excess(probe, batch, withBackward(b.pairBytes, max(recomputed, probe.Recomputed)),
				withBackward(b.sampleBytes, max(recomputed, probe.Recomputed)))
		if recomputed < probe.Recomputed {
			bytes += b.kept(batch, recomputed, probe.Recomputed)
		}
		least = min(least, bytes)
	}
	layersWithKeys := max(b.Depth-int64(recomputed), 0) + copiesInBackward
	return min(least+times(times(batch.Keys, b.KeyBytes), layersWithKeys), huge)
}

// kept returns the most bytes that the layers from:to keep for a batch.
func (b bound) kept(batch Batch, from, to int) int64 {
	var pairBytes, sampleBytes int64
	if b.knowsPairs {
		pairBytes, sampleBytes = sum(b.pairBytes[from:to]), sum(b.sampleBytes[from:to])
	}
	least := int64(huge)
	for _, probe := range b.Probes {
		bytes := b.scaled(sum(probe.Layers[from:to]), probe, batch)
		least = min(least, bytes+b.excess(probe, batch, pairBytes, sampleBytes))
	}
	return least
}

// scaled enlarges an amount of a probe by as much as a batch is larger than the probe.
func (b bound) scaled(amount int64, probe Probe, batch Batch) int64 {
	most := max(amount, ratio(amount, batch.Tokens, probe.Tokens), ratio(amount, batch.Positions, probe.Positions))
	if !b.knowsPairs { // For all that is known, the whole amount is attention scores.
		most = max(most, ratio(amount, batch.Pairs, probe.Pairs), ratio(amount, batch.PaddedPairs, probe.PaddedPairs))
	}
	return most
}

// excess returns the bytes for the pairs and samples that a batch has beyond a scaled probe.
func (b bound) excess(probe Probe, batch Batch, pairBytes, sampleBytes int64) int64 {
	pairs := max(batch.Pairs-b.scaled(probe.Pairs, probe, batch), 0)
	samples := max(batch.Samples-b.scaled(probe.Samples, probe, batch), 0)
	return times(pairs, pairBytes) + times(samples, sampleBytes)
}

// withBackward adds up the kept layers' bytes, and those of the largest layer's backward pass.
func withBackward(bytes []int64, recomputed int) int64 {
	if len(bytes) == 0 {
		return 0
	}
	return sum(bytes[recomputed:]) + times(slices.Max(bytes), copiesInBackward)
}

func sum(numbers []int64) (total int64) {
	for _, n := range numbers {
		total = min(total+n, huge)
	}
	return total
}

func times(a, b int64) int64 { return ratio(a, b, 1) }

// ratio returns amount*numerator/denominator, or 0 if the denominator is 0. None may be negative.
func ratio(amount, numerator, denominator int64) int64 {
	if denominator == 0 {
		return 0
	}
	high, low := bits.Mul64(uint64(amount), uint64(numerator))
	if high >= uint64(denominator) {
		return huge
	}
	quotient, _ := bits.Div64(high, low, uint64(denominator))
	return int64(min(quotient, huge))
}
