package pack_test

import (
	"flag"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

// TestMain fixes rapid's seed. Pass -rapid.seed=0 to explore with a random one.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

type fataler interface {
	Helper()
	Fatalf(string, ...any)
}

func mustPlan(t fataler, lengths []int32, opts pack.Options) *pack.Plan {
	t.Helper()
	plan, err := pack.NewPlan(lengths, opts)
	if err == nil {
		err = pack.Check(lengths, opts, plan)
	}
	if err != nil {
		t.Fatalf("%v", err)
	}
	return plan
}

func drawCost(t *rapid.T) pack.Cost {
	term := func(name string, choices ...int64) int64 { return rapid.SampledFrom(choices).Draw(t, name) }
	return pack.Cost{
		Sample: term("sample", 0, 1000, 1<<36), Token: term("token", 1, 24576, 1<<30),
		Square: term("square", 0, 1, 32), Windowed: term("windowed", 0, 32), Window: term("window", 1, 5, 1024),
	}
}

// drawJob draws lengths that fit the budget, from ranges of any width, and plain options.
func drawJob(t *rapid.T) ([]int32, pack.Options) {
	opts := pack.Options{
		MaxTokens: rapid.SampledFrom([]int{1, 6, 10, 100, 4096, 131072}).Draw(t, "max tokens"),
		Ranks:     rapid.IntRange(1, 9).Draw(t, "ranks"),
		Accum:     rapid.IntRange(1, 3).Draw(t, "accum"),
		Seed:      rapid.Uint64().Draw(t, "seed"),
		Attention: rapid.SampledFrom([]pack.Attention{pack.AttentionQuadratic, pack.AttentionLinear}).Draw(t, "attention"),
		Layout:    rapid.SampledFrom([]pack.Layout{pack.LayoutPacked, pack.LayoutPadded}).Draw(t, "layout"),
	}
	if rapid.Bool().Draw(t, "full cost") {
		opts.Attention, opts.Cost = "", drawCost(t)
	}
	rng := rand.New(rand.NewPCG(opts.Seed, 0))
	var lengths []int32
	for range rapid.IntRange(1, 3).Draw(t, "ranges") {
		high := max(1, opts.MaxTokens*rapid.IntRange(0, 20).Draw(t, "high")/20)
		low := max(1, high*rapid.IntRange(0, 4).Draw(t, "low")/4)
		for range rapid.IntRange(1, 300).Draw(t, "count") {
			lengths = append(lengths, int32(low+rng.IntN(high-low+1)))
		}
	}
	if rapid.Bool().Draw(t, "shuffled") {
		rng.Shuffle(len(lengths), func(i, j int) { lengths[i], lengths[j] = lengths[j], lengths[i] })
	}
	return lengths, opts
}

// drawFeatures turns on any mix of the remaining options, and adds empty and long samples.
func drawFeatures(t *rapid.T, lengths []int32, opts pack.Options) ([]int32, pack.Options) {
	opts.Order = rapid.SampledFrom([]pack.Order{pack.OrderShuffled, pack.OrderGiven}).Draw(t, "order")
	opts.TooLong = rapid.SampledFrom([]pack.TooLong{pack.TooLongTruncate, pack.TooLongDrop, pack.TooLongSplit}).Draw(t, "too long")
	opts.Align = min(opts.MaxTokens, rapid.SampledFrom([]int{1, 1, 3, 64}).Draw(t, "align"))
	opts.MaxSamples = rapid.SampledFrom([]int{0, 0, 3, 4, 17}).Draw(t, "max samples")
	opts.MaxLength = rapid.SampledFrom([]int{0, 0, opts.MaxTokens/3 + 1, 2 * opts.MaxTokens}).Draw(t, "max length")
	lengths = append(lengths, rapid.SliceOfN(rapid.Int32Range(0, int32(3*opts.MaxTokens)), 0, 5).Draw(t, "extra")...)

	size := rapid.IntRange(2, 3).Draw(t, "group size")
	switch rapid.IntRange(0, 3).Draw(t, "groups") {
	case 2:
		opts.TooLong, opts.GroupSize = pack.TooLongDrop, size
		lengths = append(lengths, make([]int32, size-len(lengths)%size+size)...)
		lengths[len(lengths)-1] = 1
	case 3: // scattered groups of uneven size
		opts.TooLong = pack.TooLongDrop
		for row := range lengths {
			opts.Groups = append(opts.Groups, int32(row%(len(lengths)*2/(2*size-1)+1)))
		}
		lengths, opts.Groups = append(lengths, 1), append(opts.Groups, -7)
	default:
		lengths = append(lengths, 1)
	}
	return lengths, opts
}

func TestEveryEpochIsValidAndAsLong(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		lengths, opts = drawFeatures(t, lengths, opts)
		first := mustPlan(t, lengths, opts).Summary
		if first.Steps < first.MinSteps {
			t.Fatalf("%d steps undercut the lower bound of %d", first.Steps, first.MinSteps)
		}
		opts.Seed, opts.Epoch = opts.Seed+1, 5
		if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Steps {
			t.Fatalf("%d steps, then %d", first.Steps, later.Steps)
		}
	})
}

func TestCostDoesNotChangeTheSteps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		lengths, opts = drawFeatures(t, lengths, opts)
		opts.Attention, opts.Cost = "", pack.Cost{}
		first := mustPlan(t, lengths, opts).Summary
		opts.Cost = drawCost(t)
		if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Steps {
			t.Fatalf("%d steps, then %d", first.Steps, later.Steps)
		}
	})
}

func TestDropLastLosesAtMostOneStep(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		lengths, opts = drawFeatures(t, lengths, opts)
		whole := mustPlan(t, lengths, opts).Summary
		if whole.Steps == 1 {
			return
		}
		opts.DropLast = true
		first := mustPlan(t, lengths, opts).Summary
		opts.Epoch++
		later := mustPlan(t, lengths, opts).Summary
		if first.Steps < whole.Steps-1 || first.Steps > whole.Steps || later.Steps != first.Steps || first.FillerBatches > 0 {
			t.Fatalf("whole %+v\nfirst %+v\nlater %+v", whole, first, later)
		}
	})
}

func stepTokens(lengths []int32, plan *pack.Plan) (tokens []int) {
	for step := range plan.Summary.Steps {
		sum, size := 0, plan.Ranks*plan.Accum
		for _, row := range plan.Samples[plan.Offsets[step*size]:plan.Offsets[(step+1)*size]] {
			sum += int(lengths[row])
		}
		tokens = append(tokens, sum)
	}
	return tokens
}

func TestNoStepIsTooSmall(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		opts.Ranks++ // a lone batch may have to be small: think of lengths 100 and 1
		plan := mustPlan(t, lengths, opts)
		mean := int(plan.Summary.Tokens) / plan.Summary.Steps
		if least := slices.Min(stepTokens(lengths, plan)); least < mean/2 {
			t.Fatalf("a step has %d tokens, and the mean is %d", least, mean)
		}
	})
}

// lptRounds cuts lengths into the longest runs that the LPT rule packs, and counts them.
func lptRounds(lengths []int32, maxTokens, ranks int) (rounds int) {
	packs := func(run []int32) bool {
		loads := make([]int, ranks)
		for _, l := range slices.Backward(slices.Sorted(slices.Values(run))) {
			loads[slices.Index(loads, slices.Min(loads))] += int(l)
		}
		return slices.Max(loads) <= maxTokens
	}
	for ; len(lengths) > 0; rounds++ {
		n := 1
		for n < len(lengths) && packs(lengths[:n+1]) {
			n++
		}
		lengths = lengths[n:]
	}
	return rounds
}

func TestGivenOrderNeedsNoMoreStepsThanLPT(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawJob(t)
		opts.Order, opts.Layout = pack.OrderGiven, pack.LayoutPacked
		got := mustPlan(t, lengths, opts).Summary.Steps
		if want := (lptRounds(lengths, opts.MaxTokens, opts.Ranks) + opts.Accum - 1) / opts.Accum; got > want {
			t.Fatalf("%d steps, where LPT needs %d", got, want)
		}
	})
}

// fewestBatches packs a handful of lengths optimally, by trying every order of them.
func fewestBatches(lengths []int32, budget int) int {
	type state struct{ batches, last int }
	best := make([]state, 1<<len(lengths))
	best[0] = state{1, 0}
	for set := 1; set < len(best); set++ {
		best[set].batches = len(lengths) + 1
		for i, l := range lengths {
			if set>>i&1 == 0 {
				continue
			}
			s := best[set&^(1<<i)]
			if s.last += int(l); s.last > budget {
				s = state{s.batches + 1, int(l)}
			}
			if s.batches < best[set].batches || s.batches == best[set].batches && s.last < best[set].last {
				best[set] = s
			}
		}
	}
	return best[len(best)-1].batches
}

func TestBoundAndPlanBracketTheOptimum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		budget := rapid.IntRange(1, 60).Draw(t, "budget")
		lengths := rapid.SliceOfN(rapid.Int32Range(1, int32(budget)), 1, 12).Draw(t, "lengths")
		s := mustPlan(t, lengths, pack.Options{MaxTokens: budget, Ranks: 1}).Summary
		if optimum := fewestBatches(lengths, budget); s.MinSteps > optimum || s.Steps > optimum+1 {
			t.Fatalf("bound %d, optimum %d, plan %d", s.MinSteps, optimum, s.Steps)
		}
	})
}

func TestThreadsDoNotChangeThePlan(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	lengths := logNormal(150_000, 100, 1, 2048)
	for _, opts := range []pack.Options{
		{MaxTokens: 512, Ranks: 8, TooLong: pack.TooLongSplit},
		{MaxTokens: 2048, Ranks: 3, Accum: 2, DropLast: true},
		{MaxTokens: 2048, Ranks: 4, Order: pack.OrderGiven},
		{MaxTokens: 2048, Ranks: 3, Accum: 2, Layout: pack.LayoutPadded},
		{MaxTokens: 2048, Ranks: 4, Order: pack.OrderGiven, Layout: pack.LayoutPadded},
	} {
		runtime.GOMAXPROCS(1)
		want := mustPlan(t, lengths, opts)
		runtime.GOMAXPROCS(5)
		if !reflect.DeepEqual(mustPlan(t, lengths, opts), want) {
			t.Errorf("%+v: five threads and one disagree", opts)
		}
	}
}
