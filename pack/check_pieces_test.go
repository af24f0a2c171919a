package pack_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

// A piece is a row, a start and a stop.
type piece [3]int32

// cutJob is a valid plan with shared prefixes and cuts, written by hand, for a test to corrupt.
type cutJob struct {
	lengths []int32
	opts    pack.Options
	batches [][]piece
	filler  []int32
	summary pack.Summary
}

func validCutJob() *cutJob {
	return &cutJob{
		lengths: []int32{12, 5, 6, 6, 4},
		opts: pack.Options{
			MaxTokens: 8, Ranks: 2, ContextParallel: true, Groups: []int32{0, 1, 1, 1, 2}, Shared: []int32{0, 0, 3, 6, 0},
		},
		batches: [][]piece{
			{{0, 0, 2}, {0, 8, 12}}, {{0, 2, 8}},
			{{1, 0, 5}, {2, 3, 6}, {3, 6, 6}}, {{4, 0, 4}},
		},
		summary: pack.Summary{Steps: 2, Samples: 5, Tokens: 24, SharedTokens: 9, CutSamples: 1},
	}
}

func (j *cutJob) check() error {
	plan := pack.Plan{Ranks: 2, Accum: 1, Offsets: []int32{0}, Filler: j.filler, Summary: j.summary}
	plan.Summary.FillerBatches = len(j.filler)
	for _, batch := range j.batches {
		for _, p := range batch {
			plan.Samples, plan.Starts, plan.Lengths = append(plan.Samples, p[0]), append(plan.Starts, p[1]), append(plan.Lengths, p[2]-p[1])
		}
		plan.Offsets, plan.Fetched = append(plan.Offsets, int32(len(plan.Samples))), append(plan.Fetched, 0)
	}
	return pack.Check(j.lengths, j.opts, &plan)
}

// add appends a step.
func (j *cutJob) add(first, second []piece, filler ...int32) {
	j.batches, j.filler = append(j.batches, first, second), filler
	j.summary.Steps++
}

func TestCheckFindsEachFaultInPieces(t *testing.T) {
	if err := validCutJob().check(); err != nil {
		t.Fatalf("before it is corrupted: %v", err)
	}
	for _, c := range []struct {
		want    string
		corrupt func(*cutJob)
	}{
		{"batch 3 is empty", func(j *cutJob) { j.batches[3] = nil }},
		{"batch 3 computes no token", func(j *cutJob) { j.batches[3] = []piece{{3, 6, 6}} }},
		{"row 5 does not exist", func(j *cutJob) { j.batches[3][0][0] = 5 }},
		{"row 4 does not have 5 tokens", func(j *cutJob) { j.batches[3][0][2] = 5 }},
		{"batch 1 is over budget", func(j *cutJob) { j.batches[1][0][2] = 11 }},
		{"batch 2 is over budget with 8 tokens in 3 samples", func(j *cutJob) { j.opts.MaxSamples = 2 }},
		{"pieces of row 0 that touch", func(j *cutJob) { j.batches[1] = []piece{{0, 2, 5}, {0, 5, 8}} }},
		{"group of row 1 together", func(j *cutJob) { j.batches[2][0], j.batches[2][1] = j.batches[2][1], j.batches[2][0] }},
		{"do not join at token 7", func(j *cutJob) { j.batches[1][0][2] = 7 }},
		{"do not join at token 2", func(j *cutJob) { j.batches[1][0][1] = 1 }},
		{"row 0 ends at token 11", func(j *cutJob) { j.batches[0][1][2] = 11 }},
		{"row 0 ends at token 12", func(j *cutJob) { j.opts.MaxLength = 11 }},
		{"do not join at token 2", func(j *cutJob) { j.batches[1], j.batches[3] = j.batches[3], j.batches[1] }},
		{"do not join at token 2", func(j *cutJob) { j.opts.ContextParallel, j.lengths[0], j.opts.MaxTokens = false, 12, 12 }},
		{"row 2 begins at token 4", func(j *cutJob) { j.batches[2][1][1] = 4 }},
		{"row 3 is apart", func(j *cutJob) { j.batches[1], j.batches[2] = append(j.batches[1], j.batches[2][2]), j.batches[2][:2] }},
		{"row 3 begins at token 0", func(j *cutJob) { j.batches[2], j.batches[3] = j.batches[2][:2], []piece{{3, 0, 6}} }},
		{"group of row 4 is divided", func(j *cutJob) { j.opts.Groups[4] = 0 }},
		{"row 3 is lost", func(j *cutJob) { j.batches[2] = j.batches[2][:2] }},
		{"row 4 is planned twice", func(j *cutJob) { j.add([]piece{{4, 0, 4}}, []piece{{4, 0, 4}}, 5) }},
		{"filler in batch 4 lacks the first tokens of row 2", func(j *cutJob) { j.add([]piece{{2, 3, 6}}, []piece{{4, 0, 4}}, 4, 5) }},
		{"row 0 out of order", func(j *cutJob) { j.opts.Order, j.batches = pack.OrderGiven, append(j.batches[2:], j.batches[:2]...) }},
		{"summary says 6 and 24", func(j *cutJob) { j.summary.Samples++ }},
		{"summary says 9 and 2", func(j *cutJob) { j.summary.CutSamples++ }},
		{"summary says 8 and 1", func(j *cutJob) { j.summary.SharedTokens-- }},
		{"miscounts what is left out", func(j *cutJob) { j.summary.DropLastSamples++ }},
		{"prefixes do not belong", func(j *cutJob) { j.opts.Shared = j.opts.Shared[:4] }},
	} {
		j := validCutJob()
		c.corrupt(j)
		if err := j.check(); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
