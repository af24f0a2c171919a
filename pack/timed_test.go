package pack_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

// randomTree returns the lengths and prefixes of rows that are sorted by their tokens. Rows may be
// duplicates, or prefixes of other rows.
func randomTree(rng *rand.Rand, rows int, longest int32) (lengths, prefixes []int32) {
	var before, depth int32
	for range rows {
		if rng.IntN(2) == 0 {
			depth = []int32{0, rng.Int32N(before + 1), before}[rng.IntN(3)]
		}
		depth = min(depth, before)
		before = max(depth+rng.Int32N(longest-depth+1), 1)
		lengths, prefixes = append(lengths, before), append(prefixes, depth)
	}
	return lengths, prefixes
}

// randomTimedJob returns a step in which every group fits, unless it may be divided.
func randomTimedJob(rng *rand.Rand, rows, ranks int) ([]int32, pack.Options) {
	longest := []int32{3, 40, 2000}[rng.IntN(3)]
	lengths, prefixes := randomTree(rng, rows, longest)
	opts := pack.Options{Ranks: ranks, MaxTokens: int(longest) * (1 + rng.IntN(6)), Prefixes: prefixes, HiddenSize: 256}
	if size := 1 + rng.IntN(3); size > 1 {
		for _, number := range rng.Perm(rows) {
			opts.Groups = append(opts.Groups, int32(number/size))
		}
		if opts.DivideGroups = rng.IntN(3) == 0; !opts.DivideGroups {
			opts.MaxTokens = max(opts.MaxTokens, size*int(longest))
		}
	}
	if rng.IntN(3) == 0 {
		return lengths, opts
	}
	for tokens := opts.MaxTokens; tokens > 0 && len(opts.Sizes) < 4; tokens /= 2 + rng.IntN(2) {
		opts.Sizes = slices.Insert(opts.Sizes, 0, pack.BatchSize{Tokens: tokens, Slowdown: 1400 - 100*len(opts.Sizes) - rng.IntN(120)})
	}
	opts.Overhead = rng.IntN(int(longest)/4 + 1)
	if kind := rng.IntN(5); kind < 2 {
		opts.Prefixes, opts.Layout = nil, []pack.Layout{pack.LayoutPacked, pack.LayoutPadded}[kind]
	}
	return lengths, opts
}

func TestTimedStepsKeepTheirPromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		lengths, opts := randomTimedJob(rng, 1+rng.IntN(80), 1+rng.IntN(9))
		opts.MaxSamples = rapid.SampledFrom([]int{0, 0, 3, 7}).Draw(t, "max samples")
		if rapid.Bool().Draw(t, "full cost") {
			opts.HiddenSize, opts.Cost = 0, drawCost(t)
		}
		if opts.Prefixes == nil {
			opts.Align = rapid.SampledFrom([]int{1, 1, 2}).Draw(t, "align")
			for i := range lengths {
				lengths[i] = max(lengths[i]-1, 1)
			}
		}
		opts.ContextParallel = opts.Layout == "" && opts.Align < 2 && rng.IntN(5) == 0
		first, again := mustStep(t, lengths, opts), mustStep(t, lengths, opts)
		if first.Summary.Samples != len(lengths) || !slices.Equal(first.Samples, again.Samples) {
			t.Fatalf("%+v, and then %+v", first, again)
		}
	})
}

// quickestStep tries every division of the groups into batches, and of the batches among the ranks.
// It asks the planner only for the time of single batches.
func quickestStep(t *testing.T, lengths []int32, opts pack.Options) int64 {
	byLabel := make([][]int32, len(lengths))
	for row := range int32(len(lengths)) {
		label := row
		if opts.Groups != nil && !opts.DivideGroups {
			label = opts.Groups[row]
		}
		byLabel[label] = append(byLabel[label], row)
	}
	items := slices.DeleteFunc(byLabel, func(rows []int32) bool { return rows == nil })

	known := map[int]int64{}
	timeOf := func(rows []int32) int64 {
		key := 0
		for _, row := range rows {
			key |= 1 << row
		}
		if _, ok := known[key]; !ok {
			known[key] = batchTime(lengths, opts, slices.Sorted(slices.Values(rows)))
		}
		return known[key]
	}
	filler := int64(math.MaxInt64)
	for _, item := range items {
		filler = min(filler, timeOf(item))
	}

	best, fewest := int64(math.MaxInt64), len(items)
	divisions(items, nil, func(batches [][]int32) {
		var times []int64
		for _, batch := range batches {
			times = append(times, timeOf(batch))
		}
		accum := (len(batches) + opts.Ranks - 1) / opts.Ranks
		hasNeedlessFiller := len(batches) < min(accum*opts.Ranks, len(items))
		if slices.Contains(times, math.MaxInt64) || hasNeedlessFiller || opts.Sizes == nil && accum > fewest {
			return
		}
		if opts.Sizes == nil && accum < fewest {
			best, fewest = math.MaxInt64, accum
		}
		times = append(times, slices.Repeat([]int64{filler}, accum*opts.Ranks-len(times))...)
		best = min(best, quickestDeal(times, make([]int64, opts.Ranks), make([]int, opts.Ranks), accum))
	})
	if best == math.MaxInt64 {
		t.Fatalf("nothing fits %v under %+v", lengths, opts)
	}
	return best
}

// batchTime returns the time of some rows that must share a batch.
func batchTime(lengths []int32, opts pack.Options, rows []int32) int64 {
	var own, prefixes []int32
	for i, row := range rows {
		own, prefixes = append(own, lengths[row]), append(prefixes, 0)
		if i > 0 && opts.Prefixes != nil {
			prefixes[i] = slices.Min(opts.Prefixes[rows[i-1]+1 : row+1])
		}
	}
	opts.Ranks, opts.Groups, opts.DivideGroups = 1, make([]int32, len(rows)), false
	if opts.Prefixes != nil {
		opts.Prefixes = prefixes
	}
	plan, err := pack.NewStep(own, opts)
	if err != nil {
		return math.MaxInt64
	}
	return plan.Summary.Time
}

func quickestDeal(times, ranks []int64, counts []int, accum int) int64 {
	if len(times) == 0 {
		return slices.Max(ranks)
	}
	best := int64(math.MaxInt64)
	for rank := range ranks {
		if counts[rank] < accum && (rank == 0 || counts[rank-1] > 0) {
			ranks[rank], counts[rank] = ranks[rank]+times[0], counts[rank]+1
			best = min(best, quickestDeal(times[1:], ranks, counts, accum))
			ranks[rank], counts[rank] = ranks[rank]-times[0], counts[rank]-1
		}
	}
	return best
}

func TestTimedStepsAgainstTheOptimum(t *testing.T) {
	const jobs = 600
	rng := rand.New(rand.NewPCG(23, 23))
	var sum, worst float64
	for range jobs {
		lengths, opts := randomTimedJob(rng, 2+rng.IntN(6), 1+rng.IntN(3))
		s, optimum := mustStep(t, lengths, opts).Summary, quickestStep(t, lengths, opts)
		if s.MinTime > optimum {
			t.Fatalf("%v under %+v: the bound is %d, and the optimum %d", lengths, opts, s.MinTime, optimum)
		}
		ratio := max(float64(s.Time)/float64(optimum), 1)
		if sum, worst = sum+ratio, max(worst, ratio); ratio > 1.1 {
			t.Logf("%.3f: %v under %+v", ratio, lengths, opts)
		}
	}
	if t.Logf("mean %.4f, worst %.3f", sum/jobs, worst); sum/jobs > 1.002 || worst > 1.1 {
		t.Error("the steps are too slow")
	}
}

// conversations returns rows that have one of a few system prompts, and prompts with some answers.
func conversations(rng *rand.Rand, rows, systems, answers int, system, prompt, answer float64) (lengths, prefixes []int32) {
	draw := func(mean float64) int32 { return int32(min(mean*math.Exp(0.7*rng.NormFloat64()-0.25), 6*mean)) }
	var depth int32
	for row := range rows {
		common := depth
		if row%answers == 0 {
			common, depth = int32(system), int32(system)+draw(prompt)
		}
		if row%(rows/systems) == 0 {
			common = 0
		}
		lengths, prefixes = append(lengths, depth+1+draw(answer)), append(prefixes, common)
	}
	return lengths, prefixes
}

func TestTimedStepsAreNearTheirBound(t *testing.T) {
	sizes := []pack.BatchSize{{Tokens: 4096, Slowdown: 1000}, {Tokens: 8192, Slowdown: 1100}, {Tokens: 32768, Slowdown: 1300}}
	for _, c := range []struct {
		name                   string
		systems, answers       int
		system, prompt, answer float64
		layout                 pack.Layout
		most                   float64
	}{
		{"unrelated", 1, 1, 3, 0, 600, "", 1.02},
		{"padded", 1, 1, 3, 0, 600, pack.LayoutPadded, 1.08},
		{"one system prompt", 1, 1, 3000, 0, 600, "", 1.6},
		{"four system prompts", 4, 1, 1000, 0, 300, "", 1.4},
		{"pairs", 1, 2, 200, 500, 300, "", 1.2},
		{"rollouts", 1, 8, 0, 1500, 300, "", 1.3},
	} {
		for _, shape := range [][2]int{{1, 32}, {2, 32}, {8, 256}, {64, 4096}} {
			lengths, prefixes := conversations(rand.New(rand.NewPCG(1, 1)), shape[1], c.systems, c.answers, c.system, c.prompt, c.answer)
			opts := pack.Options{MaxTokens: 32768, Ranks: shape[0], Sizes: sizes, Overhead: 100, Layout: c.layout}
			if c.layout == "" {
				opts.Prefixes = prefixes
			}
			plan := mustStep(t, lengths, opts)
			ratio := float64(plan.Summary.Time) / float64(plan.Summary.MinTime)
			t.Logf("%s %v: %.3f accum %d busy %.3f", c.name, shape, ratio, plan.Accum, plan.Summary.Busy)
			if ratio > c.most {
				t.Errorf("%s on %d ranks takes %.3f times its bound", c.name, shape[0], ratio)
			}
		}
	}
}

func BenchmarkTimedStep(b *testing.B) {
	lengths, prefixes := conversations(rand.New(rand.NewPCG(1, 1)), 4096, 1, 2, 200, 500, 300)
	sizes := []pack.BatchSize{{Tokens: 4096, Slowdown: 1000}, {Tokens: 8192, Slowdown: 1100}, {Tokens: 32768, Slowdown: 1300}}
	for b.Loop() {
		mustStep(b, lengths, pack.Options{MaxTokens: 32768, Ranks: 64, Prefixes: prefixes, Sizes: sizes, Overhead: 100})
	}
}

func TestCheckFindsEachFaultInATimedStep(t *testing.T) {
	for _, c := range []struct {
		want    string
		corrupt func(*pack.Plan, *pack.Options)
	}{
		{"", func(*pack.Plan, *pack.Options) {}},
		{"row 1 begins at token 41", func(p *pack.Plan, _ *pack.Options) { p.Starts[1], p.Lengths[1] = 41, 9 }},
		{"row 2 begins at token 5", func(p *pack.Plan, _ *pack.Options) { p.Starts[2], p.Lengths[2] = 5, 25 }},
		{"row 1 ends at token 49", func(p *pack.Plan, _ *pack.Options) { p.Lengths[1]-- }},
		{"holds row 2 out of order", func(p *pack.Plan, _ *pack.Options) { p.Samples[2], p.Samples[3] = 3, 2 }},
		{"row 0 is planned twice", func(p *pack.Plan, o *pack.Options) {
			p.Samples[2], p.Lengths[2], o.MaxTokens, o.Sizes[1].Tokens = 0, 50, 80, 80
		}},
		{"row 3 is lost", func(p *pack.Plan, _ *pack.Options) {
			p.Samples, p.Starts, p.Lengths, p.Offsets[2] = p.Samples[:3], p.Starts[:3], p.Lengths[:3], 3
		}},
		{"batch 0 is over budget with 100 tokens", func(p *pack.Plan, _ *pack.Options) { p.Starts[1], p.Lengths[1] = 0, 50 }},
		{"over budget with 60 tokens in 2 samples", func(_ *pack.Plan, o *pack.Options) { o.MaxSamples = 1 }},
		{"group of row 2 is divided", func(_ *pack.Plan, o *pack.Options) { o.Groups = []int32{0, 1, 0, 2} }},
		{"summary says 4, 120 and 41", func(p *pack.Plan, _ *pack.Options) { p.Summary.SharedTokens++ }},
		{"but its summary says", func(_ *pack.Plan, o *pack.Options) { o.Sizes[1].Slowdown++ }},
		{"below its lower bound", func(p *pack.Plan, _ *pack.Options) { p.Summary.MinTime = p.Summary.Time + 1 }},
		{"not one step of the rows", func(_ *pack.Plan, o *pack.Options) { o.Prefixes = o.Prefixes[:3] }},
	} {
		lengths := []int32{50, 50, 30, 30}
		opts := pack.Options{
			MaxTokens: 64, Ranks: 2, Prefixes: []int32{0, 40, 5, 0}, Overhead: 10,
			Sizes: []pack.BatchSize{{Tokens: 32, Slowdown: 1000}, {Tokens: 64, Slowdown: 1100}},
		}
		plan := mustStep(t, lengths, opts)
		if !slices.Equal(plan.Samples, []int32{0, 1, 2, 3}) {
			t.Fatalf("the plan to corrupt has changed: %+v", plan)
		}
		c.corrupt(plan, &opts)
		if err := pack.Check(lengths, opts, plan); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
