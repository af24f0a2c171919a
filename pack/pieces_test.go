package pack_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/pack"
)

// drawTrees draws scattered groups whose rows share random prefixes, with duplicates and empty
// rows among them. No row is longer than longest.
func drawTrees(t *rapid.T, longest int) (lengths, groups, shared []int32) {
	rng := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "trees"), 0))
	previous := make([]int32, rapid.IntRange(1, 12).Draw(t, "groups"))
	for range rapid.IntRange(1, 30).Draw(t, "rows") {
		group, length := rng.IntN(len(previous)), 1+rng.Int32N(1+rng.Int32N(int32(longest)))
		common := rng.Int32N(1 + min(length, previous[group]))
		if len(lengths) > 0 && rng.IntN(6) == 0 {
			length, common = previous[group], previous[group]
		}
		lengths, groups, shared = append(lengths, length), append(groups, int32(group)), append(shared, common)
		previous[group] = length
	}
	return append(lengths, 1), append(groups, -1), append(shared, 0) // one that is never dropped
}

// drawOptions draws the options that every plan may have.
func drawOptions(t *rapid.T, budgets ...int) pack.Options {
	return pack.Options{
		MaxTokens:  rapid.SampledFrom(budgets).Draw(t, "max tokens"),
		Ranks:      rapid.IntRange(1, 6).Draw(t, "ranks"),
		Accum:      rapid.IntRange(1, 3).Draw(t, "accum"),
		Seed:       rapid.Uint64().Draw(t, "seed"),
		Order:      rapid.SampledFrom([]pack.Order{pack.OrderShuffled, pack.OrderGiven}).Draw(t, "order"),
		MaxSamples: rapid.SampledFrom([]int{0, 0, 0, 1, 2, 5, 17}).Draw(t, "max samples"),
		Cost:       drawCost(t),
	}
}

func mustStep(t fataler, lengths []int32, opts pack.Options) *pack.Plan {
	t.Helper()
	opts.Accum = 0
	plan, err := pack.NewStep(lengths, opts)
	if err == nil {
		opts.Accum = plan.Accum
		err = pack.Check(lengths, opts, plan)
	}
	if err != nil {
		t.Fatalf("%v", err)
	}
	return plan
}

// keepsPromises plans a job as an epoch, as another epoch under another cost, without its last
// step, and as a single step. It returns the first summary.
func keepsPromises(t *rapid.T, lengths []int32, opts pack.Options) pack.Summary {
	first := mustPlan(t, lengths, opts).Summary
	opts.Epoch, opts.Cost = 3, drawCost(t)
	if later := mustPlan(t, lengths, opts).Summary; later.Steps != first.Steps || first.Steps < first.MinSteps {
		t.Fatalf("%d steps, then %d, with a lower bound of %d", first.Steps, later.Steps, first.MinSteps)
	}
	if step := mustStep(t, lengths, opts).Summary; step.Steps != 1 || step.Samples != first.Samples {
		t.Fatalf("the step is %+v, and the epoch %+v", step, first)
	}
	if opts.DropLast = true; first.Steps > 1 {
		if steps := mustPlan(t, lengths, opts).Summary.Steps; steps < first.Steps-1 || steps > first.Steps {
			t.Fatalf("DropLast leaves %d of %d steps", steps, first.Steps)
		}
	}
	return first
}

func TestDividedTreesKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := drawOptions(t, 1, 7, 100, 4096)
		lengths, groups, shared := drawTrees(t, opts.MaxTokens*3/2)
		opts.Groups, opts.Shared = groups, shared
		opts.DivideGroups, opts.TooLong = true, pack.TooLongDrop
		if rapid.IntRange(0, 3).Draw(t, "padded") == 0 {
			opts.Layout, opts.Shared = pack.LayoutPadded, nil
		}
		keepsPromises(t, lengths, opts)
	})
}

func TestWholeTreesKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := drawOptions(t, 1, 7, 100, 4096)
		lengths, groups, shared := drawTrees(t, opts.MaxTokens)
		opts.Groups, opts.Shared = groups, shared
		opts.MaxSamples, opts.TooLong = 0, pack.TooLongDrop
		keepsPromises(t, lengths, opts)
	})
}

// drawLongTail draws samples of all sizes up to somewhat more than a round, or trees of such.
func drawLongTail(t *rapid.T, budgets ...int) ([]int32, pack.Options) {
	opts := drawOptions(t, budgets...)
	opts.ContextParallel, opts.TooLong = true, pack.TooLongDrop
	longest := max(1, opts.MaxTokens*opts.Ranks*rapid.IntRange(1, 6).Draw(t, "quarters")/4)
	lengths, groups, shared := drawTrees(t, longest)
	switch rapid.SampledFrom([]string{"samples", "samples", "groups", "trees"}).Draw(t, "items") {
	case "samples":
		opts.TooLong = rapid.SampledFrom([]pack.TooLong{pack.TooLongTruncate, pack.TooLongDrop, pack.TooLongSplit}).Draw(t, "too long")
		opts.MaxLength = rapid.SampledFrom([]int{0, 0, longest/2 + 1}).Draw(t, "max length")
		for i := range rapid.IntRange(0, 60).Draw(t, "short samples") {
			lengths = append(lengths, int32(1+i*7919%opts.MaxTokens/3))
		}
	case "trees":
		opts.Shared = shared
		fallthrough
	case "groups":
		opts.Groups = groups
		opts.DivideGroups = opts.MaxSamples > 0 || rapid.Bool().Draw(t, "divide")
	}
	return lengths, opts
}

func TestCutPlansKeepThePromises(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawLongTail(t, 1, 7, 100, 4096)
		if s := keepsPromises(t, lengths, opts); s.Busy > s.MaxBusy || s.MaxBusy > 1.000001 {
			t.Fatalf("busy is %v, and its bound %v", s.Busy, s.MaxBusy)
		}
	})
}

// countFetched counts, token by token, what each batch needs and does not hold. A token is named
// by the row that computes it and its place there.
func countFetched(plan *pack.Plan, opts pack.Options, window int32) []int64 {
	type token struct{ row, place int32 }
	fetched := make([]int64, len(plan.Offsets)-1)
	for b := range fetched {
		inRound := map[token]bool{}
		held := map[token]bool{}
		first := b - b%plan.Ranks
		for other := first; other < first+plan.Ranks; other++ {
			for i := plan.Offsets[other]; i < plan.Offsets[other+1]; i++ {
				for n := range plan.Lengths[i] {
					computed := token{plan.Samples[i], plan.Starts[i] + n}
					inRound[computed] = inRound[computed] || !slices.Contains(plan.Filler, int32(other))
					held[computed] = held[computed] || other == b
				}
			}
		}
		for i := plan.Offsets[b]; i < plan.Offsets[b+1] && !slices.Contains(plan.Filler, int32(b)); i++ {
			origin := int32(0)
			if opts.TooLong == pack.TooLongSplit {
				origin = plan.Starts[i] - plan.Starts[i]%int32(opts.Limit())
			}
			for place := max(origin, plan.Starts[i]-window); place < plan.Starts[i] && plan.Lengths[i] > 0; place++ {
				needed := token{plan.Samples[i], place}
				for !inRound[needed] || opts.Groups != nil && opts.Groups[needed.row] != opts.Groups[plan.Samples[i]] {
					needed.row--
				}
				if !held[needed] {
					held[needed] = true
					fetched[b]++
				}
			}
		}
	}
	return fetched
}

func TestFetchedTokensAreThoseThatOtherRanksHold(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lengths, opts := drawLongTail(t, 7, 20)
		window := int32(math.MaxInt32)
		if opts.Cost.Square == 0 && opts.Cost.Windowed > 0 {
			window = int32(opts.Cost.Window)
		}
		plan := mustPlan(t, lengths, opts)
		if want := countFetched(plan, opts, window); !slices.Equal(plan.Fetched, want) {
			t.Fatalf("fetched %v, want %v", plan.Fetched, want)
		}
	})
}

func TestCostsAccountForCutPlans(t *testing.T) {
	lengths := logNormal(600, 300, 1.2, 20_000)
	for _, opts := range []pack.Options{
		{MaxTokens: 2048, Ranks: 4, TooLong: pack.TooLongSplit, Cost: pack.Cost{Sample: 9000, Token: 600, Square: 1, Fetch: 50}},
		{MaxTokens: 8192, Ranks: 4, GroupSize: 3, HiddenSize: 64, Order: pack.OrderGiven},
	} {
		opts.ContextParallel = true
		plan := mustPlan(t, lengths, opts)
		costs, _, err := pack.Costs(lengths, opts, plan)
		if err != nil {
			t.Fatal(err)
		}
		pieces, fetching := pack.CutCosts(opts, plan)
		var work, time int64
		for b, cost := range costs {
			if work += cost - fetching[b]; b%4 == 0 {
				time += slices.Max(costs[b : b+4])
			}
			if pieces[b]+fetching[b] > cost {
				t.Errorf("batch %d costs %d, with parts of %d and %d", b, cost, pieces[b], fetching[b])
			}
		}
		if busy := float64(work) / float64(4*time); math.Abs(busy-plan.Summary.Busy) > 1e-9 || slices.Max(pieces) == 0 {
			t.Errorf("%+v: the costs are %v busy, but the summary is %+v", opts, busy, plan.Summary)
		}
	}
}

func TestShortSamplesArePlannedAsEver(t *testing.T) {
	lengths := logNormal(3000, 150, 0.4, 450)
	for _, order := range []pack.Order{pack.OrderShuffled, pack.OrderGiven} {
		for _, budget := range []int{512, 4096} {
			opts := pack.Options{MaxTokens: budget, Ranks: 8, Order: order}
			want := mustPlan(t, lengths, opts)
			opts.ContextParallel = true
			if got := mustPlan(t, lengths, opts); !slices.Equal(got.Samples, want.Samples) || !slices.Equal(got.Offsets, want.Offsets) {
				t.Errorf("%+v: the plan changes, with %d cuts", opts, got.Summary.CutSamples)
			}
		}
	}
}

func TestLongTailsComeNearTheBound(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	lengths := logNormal(1500, 7000, 1.1, 131072)
	for _, order := range []pack.Order{pack.OrderShuffled, pack.OrderGiven} {
		for _, budget := range []int{32768, 131072} {
			opts := pack.Options{MaxTokens: budget, Ranks: 8, Order: order, ContextParallel: true}
			runtime.GOMAXPROCS(1)
			plan := mustPlan(t, lengths, opts)
			if s := plan.Summary; s.Busy < s.MaxBusy-0.05 || s.Fill < 0.9 || len(plan.Samples)-s.Samples > 12*s.Steps {
				t.Errorf("%+v: %d entries, %+v", opts, len(plan.Samples), s)
			}
			if runtime.GOMAXPROCS(5); !reflect.DeepEqual(mustPlan(t, lengths, opts), plan) {
				t.Errorf("%+v: five threads and one disagree", opts)
			}
		}
	}
}

func TestALimitOnSamplesLeavesRoomToBalance(t *testing.T) {
	opts := pack.Options{MaxTokens: 131072, Ranks: 8, Order: pack.OrderGiven, MaxSamples: 16, ContextParallel: true}
	if s := mustPlan(t, logNormal(1500, 7000, 1.1, 131072), opts).Summary; s.Busy < 0.9 {
		t.Errorf("%+v", s)
	}
}

func TestAStepWithOneLongSampleIsBalanced(t *testing.T) {
	for _, budget := range []int{5000, 8192, math.MaxInt32} {
		plan := mustStep(t, []int32{300, 8000, 200, 500, 400}, pack.Options{MaxTokens: budget, Ranks: 2, ContextParallel: true})
		if s := plan.Summary; plan.Accum != 1 || s.CutSamples != 1 || s.Busy < 0.92 {
			t.Errorf("a budget of %d takes %d rounds: %+v", budget, plan.Accum, s)
		}
	}
}

func TestAStepDividesGroupsWhereThatSavesTime(t *testing.T) {
	for _, c := range []struct {
		groups, ranks int
		want          []int // rows on each rank
	}{{1, 1, []int{8}}, {1, 2, []int{4, 4}}, {1, 3, []int{2, 3, 3}}, {2, 2, []int{8, 8}}, {3, 2, []int{12, 12}}, {2, 8, slices.Repeat([]int{2}, 8)}} {
		opts := pack.Options{MaxTokens: math.MaxInt32, Ranks: c.ranks, GroupSize: 8, DivideGroups: true}
		opts.Shared = slices.Repeat([]int32{0, 1024, 1024, 1024, 1024, 1024, 1024, 1024}, c.groups)
		plan := mustStep(t, slices.Repeat([]int32{1024 + 512}, 8*c.groups), opts)
		var got []int
		for rank := range c.ranks {
			got = append(got, len(plan.Batch(0, 0, rank)))
		}
		if slices.Sort(got); !slices.Equal(got, c.want) {
			t.Errorf("%d groups on %d ranks: got %v rows, want %v", c.groups, c.ranks, got, c.want)
		}
	}
}
