package pack_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

// job is a valid plan, written by hand, for a test to corrupt.
type job struct {
	lengths []int32
	opts    pack.Options
	plan    pack.Plan
}

func validJob() *job {
	return &job{
		lengths: []int32{6, 4, 5, 5, 0, 9, 3, 3},
		opts:    pack.Options{MaxTokens: 10, Ranks: 2},
		plan: pack.Plan{
			Ranks: 2, Accum: 1,
			Samples: []int32{0, 1, 2, 3, 5, 6, 7},
			Lengths: []int32{6, 4, 5, 5, 9, 3, 3},
			Offsets: []int32{0, 2, 4, 5, 7},
			Summary: pack.Summary{Steps: 2, Samples: 7, Tokens: 35},
		},
	}
}

func (j *job) loseLast() {
	j.plan.Samples, j.plan.Lengths, j.plan.Offsets[4] = j.plan.Samples[:6], j.plan.Lengths[:6], 6
	j.plan.Summary.Samples, j.plan.Summary.Tokens = 6, 32
}

func (j *job) swap(a, b int) {
	for _, s := range [][]int32{j.plan.Samples, j.plan.Lengths} {
		s[a], s[b] = s[b], s[a]
	}
}

// pad makes the plan a valid one of rectangles.
func (j *job) pad() { j.opts.Layout, j.opts.MaxTokens = pack.LayoutPadded, 12 }

func (j *job) split(starts ...int32) { j.opts.TooLong, j.plan.Starts = pack.TooLongSplit, starts }

func TestCheckFindsEachFault(t *testing.T) {
	if j := validJob(); pack.Check(j.lengths, j.opts, &j.plan) != nil {
		t.Fatal("the plan is invalid before it is corrupted")
	}
	for _, c := range []struct {
		want    string
		corrupt func(*job)
	}{
		{"for 2 ranks", func(j *job) { j.opts.Ranks = 4 }},
		{"whole steps", func(j *job) { j.plan.Offsets = []int32{0, 2, 4, 7} }},
		{"whole steps", func(j *job) { j.plan.Offsets = nil }},
		{"do not span", func(j *job) { j.plan.Offsets[4] = 9 }},
		{"batch 2 is empty", func(j *job) { j.plan.Offsets[3] = 4 }},
		{"row 8 does not exist", func(j *job) { j.plan.Samples[3] = 8 }},
		{"row -1 does not exist", func(j *job) { j.plan.Samples[0] = -1 }},
		{"row 4 has no piece", func(j *job) { j.plan.Samples[6] = 4 }},
		{"planned twice", func(j *job) { j.plan.Samples[6] = 6 }},
		{"batch 0 is over budget", func(j *job) { j.swap(1, 2) }},
		{"row 2 does not have the length 4", func(j *job) { j.plan.Samples[1], j.plan.Samples[2] = 2, 1 }},
		{"lengths do not belong", func(j *job) { j.plan.Lengths = nil }},
		{"batch 1 is over budget", func(j *job) { j.opts.Align = 2 }},
		{"batch 0 is over budget", func(j *job) { j.opts.MaxSamples = 1 }},
		{"row 5 does not have the length 9", func(j *job) { j.lengths[5] = 11 }},
		{"batch 0 is over budget with 12 tokens", func(j *job) { j.opts.Layout = pack.LayoutPadded }},
		{"batch 2 has a sample of 9 tokens", func(j *job) { j.opts.MaxLength = 8 }},
		{"row 5 does not have the length 7", func(j *job) {
			j.opts.MaxLength, j.opts.TooLong, j.plan.Lengths[4], j.plan.Summary.Tokens = 8, pack.TooLongTruncate, 7, 33
		}},
		{"batch 1 is over budget with 18 tokens", func(j *job) { j.pad(); j.swap(3, 4) }},
		{"batch 0 is over budget with 16 tokens", func(j *job) { j.pad(); j.opts.Align = 4 }},
		{"row 0 does not have the length 4", func(j *job) { j.pad(); j.plan.Lengths[0], j.plan.Lengths[1] = 4, 6 }},
		{"row 6 has no piece", func(j *job) { // its group fits only when packed, and so is dropped
			j.pad()
			j.lengths, j.opts.TooLong = append(j.lengths, 1, 1, 1), pack.TooLongDrop
			j.opts.Groups = []int32{0, 1, 2, 3, 4, 5, 6, 6, 6, 6, 6}
		}},
		{"summary says 7 and 36", func(j *job) { j.plan.Summary.Tokens++ }},
		{"row 7 is lost", (*job).loseLast},
		{"miscounts what is left out", func(j *job) { j.opts.DropLast = true; j.loseLast() }},
		{"row 4 is lost", func(j *job) { j.lengths[4], j.opts.TooLong = 11, pack.TooLongTruncate }},
		{"row 5 is lost", func(j *job) {
			j.split(0, 0, 0, 0, 0, 0, 0)
			j.lengths[5], j.plan.Lengths[4], j.plan.Summary.Tokens = 11, 10, 36
		}},
		{"row 5 has no piece to plan at token 1", func(j *job) { j.split(0, 0, 0, 0, 1, 0, 0) }},
		{"row 7 has no piece", func(j *job) { j.split(0, 0, 0, 0, 0, 0, 1000) }},
		{"starts do not belong", func(j *job) { j.split(0) }},
		{"group of row 0", func(j *job) { j.opts.GroupSize = 4 }},
		{"group of row 1", func(j *job) { j.opts.Groups = []int32{0, 1, 2, 3, 4, 5, 6, 1} }},
		{"group of row 1", func(j *job) { j.opts.GroupSize = 2; j.swap(0, 1) }},
		{"labels do not belong", func(j *job) { j.opts.Groups = []int32{0} }},
		{"row 5 out of order", func(j *job) { j.opts.Order = pack.OrderGiven; j.swap(1, 5) }},
		{"miscounts filler", func(j *job) { j.plan.Filler = []int32{2} }},
		{"ascending list", func(j *job) { j.plan.Filler, j.plan.Summary.FillerBatches = []int32{4}, 1 }},
		{"samples to spare", func(j *job) {
			j.lengths[5], j.plan.Samples[4], j.plan.Lengths[4], j.plan.Filler = 0, 6, 3, []int32{2}
			j.plan.Summary = pack.Summary{Steps: 2, Samples: 6, Tokens: 26, FillerBatches: 1}
		}},
	} {
		j := validJob()
		c.corrupt(j)
		if err := pack.Check(j.lengths, j.opts, &j.plan); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

// The repeat changes no length and no count, and lies in another thread's share.
func TestCheckFindsARepeatFarAway(t *testing.T) {
	lengths, opts := logNormal(50_000, 1e6, 0, 8), pack.Options{MaxTokens: 16, Ranks: 2}
	plan := mustPlan(t, lengths, opts)
	plan.Samples[0] = plan.Samples[len(plan.Samples)-1]
	if err := pack.Check(lengths, opts, plan); err == nil || !strings.Contains(err.Error(), "twice") {
		t.Errorf("got %v", err)
	}
}
