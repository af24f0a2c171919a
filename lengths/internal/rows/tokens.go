package rows

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// Sampling reports whether some rows will be kept with their tokens.
func (r *Parser) Sampling() bool { return r.sampler != nil }

// Wants reports whether the block's next row may enter the sample. A reader whose lists have no
// text must then decode them into Items. Once false for a row, the answer stays false.
func (r *Parser) Wants(b *Block) bool {
	return r.sampler != nil && b.keys.At(len(b.Lengths)) < r.sampler.cutoff.Load()
}

// sample checks that the gathered row has a label for each token, and offers it to the sample.
func (r *Parser) sample(b *Block) error {
	t := &r.Terms[0]
	tokens := &r.Values[t.tokensAt]
	if tokens.Content != column.List {
		return nil
	}
	if tokens.Tally.Items > fault.MaxKeptTokens {
		return fault.ErrTooManyTokens
	}
	labels := r.labelColumns()
	for _, i := range labels {
		if v := &r.Values[i]; v.Content != column.List || v.Tally.Items != tokens.Tally.Items {
			return column.NotLabels(r.Columns[i], v, tokens.Tally.Items)
		}
	}
	if b.Tokenized++; r.Wants(b) {
		row := &Sampled{Block: b, Offset: len(b.Lengths)}
		row.Err = r.decode(row, t, labels)
		r.sampler.offer(row)
	}
	return nil
}

// labelColumns returns the columns that say which of the gathered row's tokens have a label. As in
// TRL, a row's labels settle that alone, and its loss masks count only if it has no labels.
func (r *Parser) labelColumns() []int {
	if r.Values[r.labelsAt[0]].Content != "" {
		return r.labelsAt[:1]
	}
	r.masks = r.masks[:0]
	for _, i := range r.labelsAt[1:] {
		if c := r.Values[i].Content; c != "" && c != column.Null {
			r.masks = append(r.masks, i)
		}
	}
	return r.masks
}

// decode fills a sampled row from the gathered lists, and leaves out its padding.
func (r *Parser) decode(row *Sampled, t *layoutTerm, labels []int) error {
	ids := r.items(t.tokensAt)
	var mask []float64
	padding := 0
	if v := &r.Values[t.maskAt]; v.Content == column.List && v.Tally.Zeros > 0 {
		mask, padding = r.items(t.maskAt), v.Tally.Zeros
		if i := slices.IndexFunc(mask, math.IsNaN); i >= 0 {
			return column.BadItem(t.Mask, i, mask[i], "0 or 1")
		}
	}
	isPadding := func(i int) bool { return mask != nil && mask[i] == 0 }

	row.Tokens = make([]int32, 0, len(ids)-padding)
	for i, id := range ids {
		if isPadding(i) {
			continue
		}
		if !column.IsTokenID(id) {
			return column.BadItem(r.Columns[t.tokensAt], i, id, "a token id")
		}
		row.Tokens = append(row.Tokens, int32(id))
	}
	if len(row.Tokens) != len(ids)-padding { // a flag such as 1e-999 is not written as 0, but decodes to 0
		return t.NotMask(column.OtherType)
	}
	if len(labels) > 0 {
		row.Labelled = slices.Repeat([]bool{true}, len(row.Tokens))
	}
	for _, at := range labels {
		isMask, token := at != r.labelsAt[0], 0
		for i, item := range r.items(at) {
			switch {
			case isPadding(i):
				continue
			case isMask && item == 0, !isMask && item == column.IgnoredLabel:
				row.Labelled[token] = false
			case isMask && item != 1:
				return column.BadItem(r.Columns[at], i, item, "0 or 1")
			case !column.IsTokenID(item):
				return column.BadItem(r.Columns[at], i, item, "a token id or -100")
			}
			token++
		}
	}
	return nil
}

// items returns the items of the gathered list in the i-th column.
func (r *Parser) items(i int) []float64 {
	if text := r.Values[i].Text; len(text) > 0 {
		r.Items[i] = column.AppendItems(r.Items[i][:0], text)
	}
	return r.Items[i]
}
