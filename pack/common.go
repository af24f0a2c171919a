package pack

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// commonGain is the share of the batches, in thousandths, that a common prefix must save. Counting
// the prefix once obliges each batch to share it, which costs about that much.
const commonGain = 50

// CommonPays reports whether [NewPlan] would count the prefix of [Options.Common] once in each batch.
// A caller can try a few rows before it compares all rows with the prefix.
func CommonPays(lengths []int32, opts Options) (bool, error) {
	kept, err := KeptLengths(lengths, opts)
	return err == nil && opts.reserveFor(kept) > 0, err
}

func (o *Options) validateCommon(lengths []int32) error {
	if o.Common != nil && len(o.Common) != len(lengths) {
		return hint.With(fmt.Errorf("there are %d common prefixes for %d samples", len(o.Common), len(lengths)),
			"give the length of one for each sample, and 0 where the sample lacks the prefix")
	}
	for row, common := range o.Common {
		if common < 0 || common > max(lengths[row], 0) {
			return hint.Errorf("%s: its common prefix must have from 0 to %d tokens, not %d", hint.Row(row), lengths[row], common)
		}
	}
	return nil
}

// reserveFor returns the tokens that each batch sets aside for the common prefix, or 0 if that
// would save too few batches. It ignores the cost, as the number of steps must.
func (o *Options) reserveFor(kept []int32) (reserve int32) {
	var whole, own int64
	for row, common := range o.Common {
		reserve = max(reserve, min(common, kept[row]))
		whole, own = whole+int64(kept[row]), own+int64(max(kept[row]-common, 0))
	}
	budget := int64(o.MaxTokens)
	if reserve == 0 || int64(reserve) == budget || own > perMille(mulDiv(whole, budget-int64(reserve), budget), 1000-commonGain) {
		return 0
	}
	return reserve
}

// ownTokens returns how much a row takes of the budget that the reserve leaves. A row that needs
// more than all of it fits the whole budget, and so gets a batch to itself.
func (o *Options) ownTokens(row int, kept, reserve int32) int32 {
	return min(max(kept-o.Common[row], 1), kept, int32(o.MaxTokens)-reserve)
}

// planAroundCommon plans the rest of each row, after the common prefix, in the rest of the budget.
func planAroundCommon(lengths []int32, opts Options) (*Plan, error) {
	kept, err := KeptLengths(lengths, opts)
	if err != nil {
		return nil, err
	}
	reserve, rest := opts.reserveFor(kept), opts
	if rest.Common = nil; reserve == 0 {
		return NewPlan(lengths, rest)
	}
	own := make([]int32, len(kept))
	for row, length := range kept {
		own[row] = opts.ownTokens(row, length, reserve)
	}
	rest.Cost, rest.Attention, rest.HiddenSize = opts.withDefaults().Cost, "", 0
	rest.Cost.Token = min(rest.Cost.between(int64(reserve), int64(reserve)+1), maxTokenTerm) // which attends to the prefix too
	rest.Images = slices.Clone(opts.Images)
	for row := range rest.Images { // The images of the prefix are in every batch.
		rest.Images[row] = Images{0, min(int32(opts.imageTokens(int32(row), int64(opts.Common[row]), int64(kept[row]))), own[row])}
	}
	rest.MaxTokens, rest.MaxLength = opts.MaxTokens-int(reserve), 0
	p, err := NewPlan(own, rest)
	if err != nil {
		return nil, err
	}

	s := &p.Summary
	s.Tokens, s.EmptySamples = 0, 0
	for row, length := range lengths {
		if length == 0 {
			s.EmptySamples++
		} else if kept[row] < length {
			s.TooLongSamples, s.TooLongTokensLost = s.TooLongSamples+1, s.TooLongTokensLost+int64(length-kept[row])
		}
	}
	for i, row := range p.Samples {
		p.Lengths[i] = kept[row]
	}
	for b := range len(p.Offsets) - 1 {
		if l, shared := opts.commonLoad(p, b); !p.isFiller(b) {
			s.Tokens, s.SharedTokens = s.Tokens+l.tokens, s.SharedTokens+shared
		}
	}
	s.Fill = float64(s.Tokens) / float64((len(p.Offsets)-1)*opts.MaxTokens)
	return p, nil
}

// commonLoad returns the load of a batch that computes the common prefix once, and the tokens that
// the batch saves by that.
func (o *Options) commonLoad(p *Plan, b int) (sum load, shared int64) {
	var prefix int64
	for i := p.Offsets[b]; i < p.Offsets[b+1]; i++ {
		length, common := int64(p.Lengths[i]), int64(min(o.Common[p.Samples[i]], p.Lengths[i]))
		sum = sum.plus(load{length - common, 1, o.Cost.Sample + o.Cost.between(common, length)})
		prefix, shared = max(prefix, common), shared+common
	}
	return sum.plus(load{prefix, 0, o.Cost.between(0, prefix)}), shared - prefix
}
