package lengths

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/lengths/internal/fault"
	"github.com/lockstep/lockstep/lengths/internal/rows"
)

// SampleOptions bound a uniform random sample of rows. The sample has MinRows rows if there are
// so many, and beyond that as many as both maxima allow. It depends on the seed and on the files'
// bytes, and not on the number of threads.
type SampleOptions struct {
	Seed             uint64
	MinRows, MaxRows int
	MaxTokens        int64
}

// A Row is a row of the dataset with its tokens.
type Row struct {
	Number int
	Tokens []int32 // without padding
	// Labelled says of each token whether it has a label. It is nil if the row has neither labels
	// nor a loss mask.
	Labelled []bool
}

// collectSample numbers and sorts the sampled rows, or returns the first fault among them.
func collectSample(sampled []*rows.Sampled, spans map[*rows.Block]span) ([]Row, error) {
	number := func(s *rows.Sampled) int { return spans[s.Block].row + s.Offset }
	slices.SortFunc(sampled, func(a, b *rows.Sampled) int { return cmp.Compare(number(a), number(b)) })
	sample := make([]Row, len(sampled))
	for i, s := range sampled {
		if s.Err != nil {
			place := spans[s.Block]
			return nil, place.explain(fault.At(place.offsetOf(s.Offset), s.Err))
		}
		sample[i] = Row{number(s), s.Tokens, s.Labelled}
	}
	return sample, nil
}
