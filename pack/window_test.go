package pack_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/pack"
)

// planStream reads a few rows at a time, as a loader does, and returns the windows in order.
func planStream(t *testing.T, lengths []int32, opts pack.Options, steps int) (windows []pack.Window) {
	t.Helper()
	groups := opts.Groups
	for start, stop := 0, 0; start < len(lengths); {
		if groups != nil {
			opts.Groups = groups[start:stop]
		}
		w, err := pack.NewWindow(lengths[start:stop], opts, pack.Stream{Steps: steps, Ended: stop == len(lengths)})
		if err == nil && w.Plan != nil {
			err = pack.Check(lengths[start:start+w.Rows], w.Options, w.Plan)
		}
		if err != nil {
			t.Fatal(err)
		}
		if w.Rows == 0 {
			stop = min(stop+30, len(lengths))
			continue
		}
		windows, start = append(windows, w), start+w.Rows
	}
	return windows
}

func TestWindowsPlanEveryRowOnceInNearlyAsFewSteps(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 20 {
		opts := pack.Options{MaxTokens: 200 + rng.IntN(300), Ranks: 1 + rng.IntN(3), Accum: 1 + rng.IntN(2), MaxSamples: 6 * rng.IntN(2)}
		lengths, size := make([]int32, 3000), 1+rng.IntN(3)
		for i := range lengths {
			lengths[i] = 1 + rng.Int32N(60)
			if size > 1 {
				opts.Groups = append(opts.Groups, int32(i/size))
			}
		}
		whole, err := pack.NewPlan(lengths, opts)
		if err != nil {
			t.Fatal(err)
		}
		samples, steps := 0, 0
		for _, w := range planStream(t, lengths, opts, 16) {
			samples, steps = samples+w.Plan.Summary.Samples, steps+w.Plan.Summary.Steps
			if w.Rows%size != 0 {
				t.Fatalf("a window of %d rows splits a group of %d", w.Rows, size)
			}
		}
		if samples != len(lengths) || steps > whole.Summary.Steps*21/20+1 {
			t.Fatalf("%d samples in %d steps, against %d in %d", samples, steps, len(lengths), whole.Summary.Steps)
		}
	}
}

func TestOnlyTheLastWindowDropsItsLastStep(t *testing.T) {
	windows := planStream(t, slices.Repeat([]int32{10}, 200), pack.Options{MaxTokens: 50, Ranks: 2, DropLast: true}, 4)
	for i, w := range windows {
		if last := i == len(windows)-1; w.Options.DropLast != last || (w.Plan.Summary.DropLastSamples > 0) != last {
			t.Errorf("window %d of %d drops %d samples", i, len(windows), w.Plan.Summary.DropLastSamples)
		}
	}
}

func TestLargeRowsMakeAWindowSmaller(t *testing.T) {
	lengths, bytes := slices.Repeat([]int32{10}, 100), slices.Repeat([]int32{1 << 26}, 100)
	w, err := pack.NewWindow(lengths, pack.Options{MaxTokens: 1000, Ranks: 1}, pack.Stream{Bytes: bytes})
	if err != nil || w.Rows != 7 {
		t.Errorf("got %d rows of 64 MiB and %v, want the 7 that leave some of 512 MiB free", w.Rows, err)
	}
}

func TestKeptLengths(t *testing.T) {
	lengths := []int32{3, 0, 12, 6, 6, 2}
	for _, c := range []struct {
		opts pack.Options
		want []int32
	}{
		{pack.Options{TooLong: pack.TooLongTruncate}, []int32{3, 0, 10, 6, 6, 2}},
		{pack.Options{TooLong: pack.TooLongSplit, Align: 4}, []int32{3, 0, 8, 6, 6, 2}},
		{pack.Options{TooLong: pack.TooLongDrop, MaxLength: 5}, []int32{3, 0, 0, 0, 0, 2}},
		{pack.Options{TooLong: pack.TooLongDrop, MaxLength: 1}, []int32{0, 0, 0, 0, 0, 0}},
		{pack.Options{TooLong: pack.TooLongDrop, GroupSize: 2}, []int32{3, 0, 0, 0, 6, 2}},
		{pack.Options{TooLong: pack.TooLongDrop, GroupSize: 2, Layout: pack.LayoutPadded}, []int32{3, 0, 0, 0, 0, 0}},
		{pack.Options{TooLong: pack.TooLongDrop, GroupSize: 2, DivideGroups: true}, []int32{3, 0, 0, 6, 6, 2}},
	} {
		c.opts.MaxTokens, c.opts.Ranks = 10, 1
		if got, err := pack.KeptLengths(lengths, c.opts); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v and %v, want %v", c.opts, got, err, c.want)
		}
	}
	_, err := pack.KeptLengths(lengths, pack.Options{MaxTokens: 10, Ranks: 1})
	if long, ok := errors.AsType[*pack.TooLongError](err); !ok || long.Row != 2 || long.Limit != 10 || long.Group {
		t.Errorf("got %#v, want the refusal of row 2", long)
	}
}
