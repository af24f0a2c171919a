package memory

import (
	"errors"
	"fmt"
	"slices"
)

// A Batch is what the memory of a forward and backward pass depends on.
type Batch struct {
	Tokens  int64 // the tokens that the layers compute, with any padding
	Samples int64 // the samples or segments
	Pairs   int64 // the sum, over the samples, of their queries times their keys
	Keys    int64 // the keys that segments copy from shared prefixes or from other ranks

	// A padded batch that the model may or may not pack has these too. Its loss may hold outputs for
	// every position, and its layers may compute all pairs of positions.
	Positions, PaddedPairs int64
}

// A Probe is a pass that was measured.
type Probe struct {
	Batch
	Recomputed int     // how many layers the pass recomputed
	Peak       int64   // the most bytes that the pass held at once
	Layers     []int64 // the bytes that each layer kept, or would have kept
	Nanos      int64   // the time of the pass, or 0 if it was not timed
}

// A Profile is what is known of a model.
type Profile struct {
	Probes       []Probe
	Recomputable int   // how many of the layers, from the first on, may be recomputed
	KeyBytes     int64 // the bytes of one token's key and value in one layer
	PairBytes    int64 // what one layer keeps for a pair of tokens; used if no layer was observed
	Depth        int64 // the number of layers that attend, less those that are always recomputed
}

const mostLayers = 1 << 16

func (p Profile) validate() error {
	if len(p.Probes) == 0 {
		return errors.New("the profile has no probe")
	}
	layers := len(p.Probes[0].Layers)
	if p.Recomputable < 0 || p.Recomputable > layers || min(p.KeyBytes, p.PairBytes, p.Depth) < 0 || p.Depth > mostLayers {
		return errors.New("the profile's numbers of layers or of bytes are out of range")
	}
	for i, probe := range p.Probes {
		numbers := slices.Concat(probe.Layers, []int64{probe.Peak, probe.Nanos, int64(probe.Recomputed)})
		if !probe.isValid() || probe.Tokens == 0 || len(probe.Layers) != layers ||
			probe.Recomputed > p.Recomputable || slices.Min(numbers) < 0 || slices.Max(numbers) > huge {
			return fmt.Errorf("probe %d is out of range", i)
		}
	}
	return nil
}

func (b Batch) isValid() bool {
	numbers := []int64{b.Tokens, b.Samples, b.Pairs, b.Keys, b.Positions, b.PaddedPairs}
	return slices.Min(numbers) >= 0 && slices.Max(numbers) <= huge
}
