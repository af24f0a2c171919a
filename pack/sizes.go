package pack

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// Limits that keep a step's time within 64 bits.
const (
	maxSlowdown = 1 << 20
	maxOverhead = 1 << 24
)

// never is the time of a batch that is over budget. A few such times can still be added.
const never = math.MaxInt64 / 8

// A BatchSize is one range of batch sizes, which begins after the range before it.
type BatchSize struct {
	Tokens   int // the most tokens that a batch in this range computes
	Slowdown int // the time that such a batch takes for each unit of cost, in thousandths
}

// timed reports whether the options are for [planTimedStep].
func (o *Options) timed() bool { return o.Prefixes != nil || o.Sizes != nil }

func (o *Options) validateTimed() error {
	switch {
	case o.Overhead != 0 && o.Sizes == nil:
		return hint.Errorf("{Overhead} needs {Sizes}")
	case !o.timed():
		return nil
	case o.Shared != nil:
		return hint.With(hint.Errorf("{Shared} cannot go with {Prefixes} or {Sizes}"), "sort all rows by their tokens, and give {Prefixes}")
	case o.TooLong != TooLongRefuse || o.Order != OrderShuffled:
		return hint.Errorf("{Prefixes} and {Sizes} cannot go with {TooLong} or {Order}")
	case o.Sizes != nil && (len(o.Sizes) == 0 || o.Sizes[len(o.Sizes)-1].Tokens != o.MaxTokens):
		return hint.Errorf("the last of {Sizes} must end at {MaxTokens}")
	}
	least := 1
	for _, size := range o.Sizes {
		err := cmp.Or(within("a batch size", size.Tokens, least, o.MaxTokens), within("a slowdown", size.Slowdown, 1, maxSlowdown))
		if err != nil {
			return hint.Errorf("in {Sizes}, which must ascend, %w", err)
		}
		least = size.Tokens + 1
	}
	return within(hint.Option("Overhead"), o.Overhead, 0, maxOverhead)
}

var errOnlyForSteps = hint.With(hint.Errorf("{Prefixes} and {Sizes} are only for a single step"), "call NewStep")

var errStepTooCostly = hint.With(errors.New("the time of the step does not fit 60 bits"), "give {Cost} in a larger unit")

// A clock models the time that a batch takes.
type clock struct {
	sizes    []BatchSize
	overhead int64 // as a cost
}

func (o *Options) clock() clock {
	if o.Sizes == nil {
		return clock{sizes: []BatchSize{{o.MaxTokens, 1000}}}
	}
	return clock{o.Sizes, int64(o.Overhead) * o.Cost.between(0, 1)}
}

// rangeOf returns the index of the range that holds so many tokens, or the number of ranges.
func (c *clock) rangeOf(tokens int64) int {
	low, high := 0, len(c.sizes)
	for low < high {
		if middle := (low + high) / 2; int64(c.sizes[middle].Tokens) < tokens {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low
}

// time returns the time of a batch, or never. A batch that is smaller than the range with the
// index least is timed as if it were in that range.
func (c *clock) time(tokens, cost int64, least int) int64 {
	i := max(c.rangeOf(tokens), least)
	if i == len(c.sizes) {
		return never
	}
	return perMille(cost+c.overhead, int64(c.sizes[i].Slowdown))
}

// fastest returns the index of the last range that has the least slowdown.
func (c *clock) fastest() (best int) {
	for i, size := range c.sizes {
		if size.Slowdown <= c.sizes[best].Slowdown {
			best = i
		}
	}
	return best
}

// leastSlowdown returns the least slowdown of any batch that has at least so many tokens.
func (c *clock) leastSlowdown(tokens int64) int64 {
	return int64(slices.MinFunc(c.sizes[c.rangeOf(tokens):], bySlowdown).Slowdown)
}

func bySlowdown(a, b BatchSize) int { return a.Slowdown - b.Slowdown }
