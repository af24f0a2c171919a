package pack

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// Limits that keep row numbers within 32 bits and costs within 64.
const (
	maxItemTokens     = 1 << 24
	maxHiddenSize     = 1 << 20
	maxBatchesPerStep = 1 << 20
	maxEntries        = math.MaxInt32 - maxBatchesPerStep
)

const defaultHiddenSize = 4096

// fetchesPerToken is how many tokens' keys and values a rank fetches, by default, in the time
// that the linear layers take for one token.
const fetchesPerToken = 6

// Order says which samples may share a step.
type Order string

// The orders.
const (
	OrderShuffled Order = "shuffled" // any, drawn afresh for each seed and epoch
	OrderGiven    Order = "given"    // each round is a consecutive run of the input
)

// Layout says how the samples of a batch lie in memory.
type Layout string

// The layouts.
const (
	LayoutPacked Layout = "packed" // end to end
	LayoutPadded Layout = "padded" // a row each, all as long as the longest
)

// TooLong says what becomes of a sample that exceeds [Options.Limit].
type TooLong string

// The treatments of long samples. [Summary] counts what each one loses.
const (
	TooLongRefuse   TooLong = "error"    // fail with a [*TooLongError]
	TooLongTruncate TooLong = "truncate" // keep its first tokens
	TooLongDrop     TooLong = "drop"     // leave it out
	TooLongSplit    TooLong = "split"    // cut it into pieces as long as the limit, and a rest
)

// Attention names a common [Cost].
type Attention string

// The cost models.
const (
	AttentionQuadratic Attention = "quadratic" // 6·hidden·l + l²
	AttentionLinear    Attention = "linear"    // l
)

// Options describe a training job. MaxTokens and Ranks are required. Any other zero value
// selects the default, which for the named types is their first constant.
type Options struct {
	MaxTokens int // the budget of one batch
	Ranks     int // data-parallel ranks
	Accum     int // batches that each rank runs in a step; default 1
	MaxLength int // the most tokens in a sample, before alignment; default what fits the budget
	Layout    Layout

	Order    Order
	Seed     uint64
	Epoch    uint64
	DropLast bool // leave out what does not fill a whole step
	TooLong  TooLong

	// Cost decides which samples are balanced against which, and never the number of steps.
	// Attention and HiddenSize are a short way to give one, and must be left alone if it is set.
	Cost       Cost
	Attention  Attention
	HiddenSize int // default 4096

	Align      int // each sample takes up its length rounded up to a multiple of this
	MaxSamples int // the most samples in a batch; default no limit

	// Samples of one group share a batch. Groups holds a label for each sample, or else
	// each GroupSize consecutive samples are a group. A group is never truncated or split.
	Groups    []int32
	GroupSize int

	// Shared holds, for each row, how many leading tokens it has in common with the previous row
	// of its group. They are computed once, and count once in budget and cost. Sort each group's
	// rows by their tokens, so that every run of them is a prefix tree.
	Shared []int32

	// Prefixes is for [NewStep], in place of Shared. It holds, for each row, how many leading tokens
	// the row has in common with the row before it, whatever their groups. Sort all rows by their
	// tokens. Any rows of one batch then compute a common prefix once, where that saves time. With
	// ContextParallel and groups, rows share prefixes only within their group.
	Prefixes []int32

	// Common is for [NewPlan] and [NewWindow], without groups. It holds, for each row, how many of its
	// leading tokens are those of one prefix, such as a system prompt. If that saves enough batches,
	// the prefix counts once in each batch's budget, and the summary has SharedTokens. The plan still
	// lists whole rows, and the caller must compute the prefix once in each batch.
	Common []int32

	// Images holds where each row's images are, so that [Cost.Image] can be charged for them. Rows
	// that share the tokens of an image pay for it once. It is for [NewPlan] and [NewStep], in the
	// packed layout without ContextParallel.
	Images []Images

	// Sizes and Overhead let [NewStep] choose how many batches there are, and how large. A batch
	// takes its cost plus that of Overhead tokens, times the slowdown of the range that its computed
	// tokens fall in. The ranges ascend, and the last ends at MaxTokens. ContextParallel ignores both.
	Sizes    []BatchSize
	Overhead int

	// DivideGroups lets a group that does not fit be divided into runs of consecutive rows, each
	// of which repeats the shared prefix. [NewStep] also divides groups to balance the ranks.
	DivideGroups bool

	// ContextParallel lets a sample or a group be cut into pieces on several ranks of one round,
	// where it is over the budget or would keep the other ranks waiting.
	ContextParallel bool
}

// Validate reports options that no dataset could be planned with.
func (o Options) Validate() error {
	if o.Cost != (Cost{}) && (o.Attention != "" || o.HiddenSize != 0) {
		return hint.With(hint.Errorf("{Cost} replaces {HiddenSize} and {Attention}"), "give only {Cost}, or leave it out")
	}
	o = o.withDefaults()
	largestGroup := o.MaxSamples
	if o.DivideGroups {
		largestGroup = math.MaxInt32
	}
	err := cmp.Or(
		within(hint.Option("MaxTokens"), o.MaxTokens, 1, math.MaxInt32),
		within(hint.Option("Ranks"), o.Ranks, 1, maxBatchesPerStep),
		within(hint.Option("Accum"), o.Accum, 1, maxBatchesPerStep/max(o.Ranks, 1)),
		within(hint.Option("MaxLength"), o.MaxLength, 0, math.MaxInt32),
		within(hint.Option("HiddenSize"), o.HiddenSize, 1, maxHiddenSize),
		within(hint.Option("Align"), o.Align, 1, min(o.MaxTokens, maxItemTokens)),
		within(hint.Option("MaxSamples"), o.MaxSamples, 1, math.MaxInt32),
		within(hint.Option("GroupSize"), o.GroupSize, 0, largestGroup),
		oneOf("Layout", o.Layout, LayoutPacked, LayoutPadded),
		oneOf("Order", o.Order, OrderShuffled, OrderGiven),
		oneOf("TooLong", o.TooLong, TooLongRefuse, TooLongTruncate, TooLongDrop, TooLongSplit),
		oneOf("Attention", o.Attention, AttentionQuadratic, AttentionLinear),
		o.Cost.validate(),
		o.validateTimed(),
	)
	switch {
	case err != nil:
		return err
	case o.Groups != nil && o.GroupSize > 0:
		return hint.With(errors.New("groups are given both by label and by size"), "give only one of them")
	case o.Shared != nil && o.Groups == nil && o.GroupSize == 0:
		return hint.With(errors.New("prefixes are shared only within a group, and there are no groups"), "give {GroupSize} or {Groups}")
	case (o.Shared != nil || o.Prefixes != nil) && (o.Layout != LayoutPacked || o.Align > 1):
		return hint.With(errors.New("shared prefixes need the packed layout without alignment"), "leave out {Layout} and {Align}, or share no prefixes")
	case o.Common != nil && (o.grouped() || o.timed() || o.ContextParallel || o.TooLong == TooLongSplit || o.Layout != LayoutPacked || o.Align > 1):
		return hint.With(errors.New("a common prefix needs whole, packed samples without groups or alignment"), "leave out {Common}")
	case o.ContextParallel && o.Layout != LayoutPacked:
		return hint.With(hint.Errorf("{ContextParallel} needs the packed layout"), "choose {Layout=packed}, or leave out {ContextParallel}")
	case o.ContextParallel && o.Align > 1:
		return hint.With(hint.Errorf("{ContextParallel} cuts samples at any token, so it cannot align them"), "leave out {Align} or {ContextParallel}")
	case o.grouped() && (o.TooLong == TooLongTruncate || o.TooLong == TooLongSplit):
		return hint.With(fmt.Errorf("cannot %s a group", o.TooLong),
			"shorten the samples when you tokenize them, or choose {TooLong=error|drop}")
	}
	return nil
}

func (o Options) withDefaults() Options {
	o.Accum = cmp.Or(o.Accum, 1)
	o.Layout = cmp.Or(o.Layout, LayoutPacked)
	o.Order = cmp.Or(o.Order, OrderShuffled)
	o.TooLong = cmp.Or(o.TooLong, TooLongRefuse)
	o.Attention = cmp.Or(o.Attention, AttentionQuadratic)
	o.HiddenSize = cmp.Or(o.HiddenSize, defaultHiddenSize)
	o.Cost = o.cost()
	o.Cost.Fetch = cmp.Or(o.Cost.Fetch, o.Cost.Token/fetchesPerToken)
	o.Align = cmp.Or(o.Align, 1)
	o.MaxSamples = cmp.Or(o.MaxSamples, math.MaxInt32)
	return o
}

func (o *Options) grouped() bool { return o.Groups != nil || o.GroupSize > 1 || o.Shared != nil }

// Limit returns the length of the longest sample: MaxLength, or if that is less the budget
// rounded down to a multiple of Align. With ContextParallel the budget is that of all ranks.
func (o *Options) Limit() int {
	return min(cmp.Or(o.MaxLength, math.MaxInt32), o.capacity()-o.capacity()%max(o.Align, 1))
}

// capacity returns the most tokens in an item.
func (o *Options) capacity() int {
	if o.ContextParallel {
		return o.Ranks * o.MaxTokens
	}
	return o.MaxTokens
}

func (o *Options) batchesPerStep() int { return o.Ranks * o.Accum }

func within[T int | int64](name any, value, low, high T) error {
	if value < low || value > high {
		return hint.Errorf("%s must be from %d to %d, not %d", name, low, high, value)
	}
	return nil
}

func oneOf[T ~string](name hint.Option, value T, choices ...T) error {
	if !slices.Contains(choices, value) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			names[i] = string(choice)
		}
		return hint.Errorf("%s must be %s, not %q", name, hint.Either(names), value)
	}
	return nil
}
