package pack

import (
	"errors"
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/ints"
)

const (
	// By default a window gives each rank this many batches, in at least this many steps. On the
	// length sets of docs/benchmarks.md, larger windows balance no better.
	windowBatches, windowSteps = 128, 4

	windowBytes = 1 << 29 // the most memory that one rank's samples may take in a window
	tailSteps   = 2       // steps that are read beyond a window, so that the last window is not tiny
	windowSlack = 2       // the thousandths of a window's budget that its last step may leave unused
	maxLoad     = 1 << 52 // keeps a window's load within 64 bits when it is counted in thousandths
)

// A Stream describes the rows that have been read from a stream and not yet planned.
type Stream struct {
	Steps int     // about how many steps a window should have; default 128 batches for each rank
	Bytes []int32 // the memory that each row takes; default none
	Ended bool    // whether the stream has no further rows

	// Whole makes all the rows one window, whatever its size. A resumed run passes the rows of the
	// window that it saved.
	Whole bool
}

// A Window is the first rows of a [Stream], and their plan.
//
// A load is a number of tokens. A sample has more load than tokens if it fills MaxSamples or the
// window's memory sooner than it fills MaxTokens.
type Window struct {
	Rows    int     // how many rows the window takes; 0 if more must be read first
	Plan    *Plan   // nil if there are no rows, or if all of them are empty or dropped
	Options Options // those of the plan, to give to [Check] with the window's rows

	Load    int64 // of all the rows that were given
	Lacking int64 // if Rows is 0, the load that is still to be read
	Step    int64 // the load of one step
}

// NewWindow plans the next window of a stream. It takes as many of the first rows as fill whole
// steps, or all rows once the stream has ended and too few are left for two windows. Only that last
// window obeys DropLast. Groups must be given by label, with the rows of each group adjacent.
func NewWindow(lengths []int32, opts Options, stream Stream) (Window, error) {
	if opts.GroupSize != 0 || stream.Steps < 0 || stream.Bytes != nil && len(stream.Bytes) != len(lengths) {
		return Window{}, errors.New("a window needs groups by label, no negative Steps, and Bytes for every row or none")
	}
	kept, err := KeptLengths(lengths, opts)
	if err != nil {
		return Window{}, err
	}
	s := newSizer(lengths, kept, opts, stream)
	w := Window{Load: s.loads[len(lengths)], Step: s.step}
	lacking := s.full + tailSteps*s.step - w.Load

	switch {
	case stream.Whole || stream.Ended && lacking > 0:
		// After a long run of dropped rows, the last window may hold less than one step.
		tooFewLeft := slices.Contains(kept, 0) && s.keptLoad < s.step
		return s.plan(w, len(lengths), opts.DropLast && stream.Ended && !tooFewLeft)
	case lacking > 0:
		w.Lacking = lacking
		return w, nil
	}
	return s.planWholeSteps(w)
}

// A sizer chooses how many rows make a window.
type sizer struct {
	lengths, kept []int32
	opts          Options
	loads         []int64 // of the first 0, 1, 2 and more rows
	keptLoad      int64   // of the rows that are neither empty nor dropped
	step, full    int64   // the load of a step, and of a window
}

func newSizer(lengths, kept []int32, opts Options, stream Stream) sizer {
	o := opts.withDefaults()
	s := sizer{lengths: lengths, kept: kept, opts: opts, loads: make([]int64, 1, len(lengths)+1)}
	s.step = int64(o.MaxTokens) * int64(o.batchesPerStep())
	steps := stream.Steps
	if steps == 0 {
		steps = max(ints.CeilDiv(windowBatches, o.Accum), windowSteps)
	}
	s.full = min(int64(steps), maxLoad/s.step) * s.step

	least, rankTokens := int64(max(o.MaxTokens/o.MaxSamples, 1)), min(s.full/int64(o.Ranks), 1<<31)
	reserve := o.reserveFor(kept)
	for row, length := range kept {
		if o.TooLong == TooLongSplit {
			length = lengths[row]
		}
		load := o.loadOf(int(length)).tokens
		if o.Shared != nil {
			load -= int64(o.Shared[row])
		}
		if reserve > 0 {
			load = ints.CeilDiv(int64(o.ownTokens(row, length, reserve))*int64(o.MaxTokens), int64(o.MaxTokens)-int64(reserve))
		}
		if stream.Bytes != nil {
			load = max(load, int64(stream.Bytes[row])*rankTokens/windowBytes)
		}
		load = max(load, least)
		s.loads = append(s.loads, s.loads[row]+load)
		if kept[row] > 0 {
			s.keptLoad += load
		}
	}
	return s
}

// planWholeSteps plans a window whose last step is nearly full.
func (s *sizer) planWholeSteps(w Window) (Window, error) {
	const unit = 1000 // The bounds are in thousandths of a token.
	high := s.full * (unit - windowSlack/2)
	best, err := s.plan(w, s.rowsWithin(high/unit), false)
	if err != nil || best.steps() <= 1 || best.steps()*s.step == s.full {
		return best, err
	}

	// Batches cannot be filled to the last token, so the rows have spilled into a further step.
	// Bisect for the most rows that do without that step.
	steps := best.steps()
	for low := high / steps * (steps - 1); high-low > max(perMille(high, windowSlack), 1); {
		middle := low + (high-low)/2
		trial, err := s.plan(w, s.rowsWithin(middle/unit), false)
		switch {
		case err != nil:
			return trial, err
		case trial.steps() < steps:
			low, best = middle, trial
		default:
			high = middle
		}
	}
	return best, nil
}

// rowsWithin counts the rows of the first groups that fit a load. It takes at least one group.
func (s *sizer) rowsWithin(load int64) int {
	fitting := sort.Search(len(s.lengths), func(row int) bool { return s.loads[row+1] > load })
	rows := fitting
	for rows > 0 && s.splitsGroup(rows) {
		rows--
	}
	for rows == 0 || s.splitsGroup(rows) {
		rows++
	}
	return rows
}

func (s *sizer) splitsGroup(rows int) bool {
	groups := s.opts.Groups
	return rows < len(groups) && groups[rows] == groups[rows-1]
}

// plan completes a window with the plan of the first rows.
func (s *sizer) plan(w Window, rows int, dropLast bool) (Window, error) {
	w.Rows, w.Options = rows, s.opts
	w.Options.DropLast = dropLast
	if s.opts.Groups != nil {
		w.Options.Groups = s.opts.Groups[:rows]
	}
	if s.opts.Shared != nil {
		w.Options.Shared = s.opts.Shared[:rows]
	}
	if s.opts.Common != nil {
		w.Options.Common = s.opts.Common[:rows]
	}
	if !slices.ContainsFunc(s.kept[:rows], func(length int32) bool { return length > 0 }) {
		return w, nil
	}
	var err error
	w.Plan, err = NewPlan(s.lengths[:rows], w.Options)
	return w, err
}

func (w Window) steps() int64 {
	if w.Plan == nil {
		return 0
	}
	return int64(w.Plan.Summary.Steps)
}
