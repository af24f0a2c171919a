package memory

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// A model simulates the memory of a transformer, phase by phase.
type model struct {
	layers                            int
	kept, input, transient, pair      int64 // for a token, or a pair, in one layer
	logits, tile, embedding, weighted int64 // for a token of a tile, its tokens, and two constants
}

func randomModel(r *rand.Rand) model {
	m := model{layers: 1 + r.IntN(40), kept: 1000 + r.Int64N(200_000), tile: 64 << r.IntN(6)}
	m.input, m.transient, m.logits = m.kept/20, r.Int64N(m.kept), r.Int64N(10*m.kept)
	m.embedding, m.weighted = r.Int64N(5000*m.kept), r.Int64N(500*m.kept)
	if r.IntN(3) == 0 {
		m.pair = 4 + r.Int64N(200)
	}
	return m
}

func (m model) layer(b Batch) int64 { return m.kept*b.Tokens + m.pair*b.Pairs }

func (m model) peak(b Batch, recomputed int) int64 {
	inputs := int64(m.layers) * m.input * b.Tokens
	kept := inputs + int64(m.layers-recomputed)*m.layer(b)
	backward := max(m.transient*b.Tokens+2*m.pair*b.Pairs, m.weighted)
	return max(kept+m.logits*min(b.Tokens, m.tile), kept+backward, inputs+m.layer(b)+backward, m.embedding)
}

func samples(count, length int64) Batch {
	return Batch{Tokens: count * length, Samples: count, Pairs: count * length * length}
}

func (m model) probe(b Batch, recomputed int, nanos int64) Probe {
	return Probe{b, recomputed, m.peak(b, recomputed), slices.Repeat([]int64{m.layer(b)}, m.layers), nanos}
}

func (m model) profile(r *rand.Rand) Profile {
	p := Profile{Recomputable: m.layers}
	p.Probes = []Probe{m.probe(samples(2, 15), m.layers, 0), m.probe(samples(6, 5), m.layers, 0)}
	for range r.IntN(6) {
		b := samples(1+r.Int64N(8), 1+r.Int64N(1000))
		p.Probes = append(p.Probes, m.probe(b, m.layers*r.IntN(2), r.Int64N(1e9)))
	}
	return p
}

func TestNoBatchExceedsItsBound(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		m := randomModel(r)
		profile, batch := m.profile(r), samples(1+r.Int64N(30), 1+r.Int64N(20_000))
		choice, err := Choose(profile, batch, r.Int64N(2*m.peak(batch, 0)))
		if truth := m.peak(batch, choice.Recomputed); err != nil || choice.Peak < truth-truth/1000 {
			t.Fatalf("%+v needs %d for %+v, but got %+v, %v", m, truth, batch, choice, err)
		}
	}
}

func TestEveryPlanPassesTheCheckWhateverTheClockSays(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 1000 {
		m := randomModel(r)
		profile := m.profile(r)
		opts := Options{r.Int64N(80<<30) - 1<<30, 1 + r.Int64N(50_000), 1 + r.Int64N(1e6), r.IntN(2) == 0, r.Int64N(1e9)}
		plan, err := NewPlan(profile, opts)
		if err == nil {
			err = Check(profile, opts, plan)
		}
		if n := len(plan.Ranges); err != nil || n > 0 && plan.Ranges[n-1].Slowdown > 2000 {
			t.Fatalf("%+v with %+v: %+v, %v", m, opts, plan, err)
		}
	}
}

// A model of four layers that each keep 1,000 bytes a token, probed with 100 tokens.
var (
	small        = model{layers: 4, kept: 1000}
	smallProfile = Profile{
		Probes:       []Probe{small.probe(samples(2, 50), 0, 0), small.probe(samples(4, 25), 0, 0), small.probe(samples(2, 50), 4, 0)},
		Recomputable: 4, KeyBytes: 10, Depth: 4,
	}
	smallOptions = Options{Budget: 1_200_000, Longest: 500, StepTokens: 5000}
)

func TestABatchRecomputesOnlyWhatItMust(t *testing.T) {
	for _, c := range []struct {
		batch Batch
		want  Choice
	}{
		{samples(1, 10), Choice{0, 400_000}}, // No probe shows that it needs less than a probe.
		{samples(3, 100), Choice{0, 1_200_000}},
		{samples(4, 100), Choice{2, 1_200_000}},
		{samples(1, 1200), Choice{4, 1_200_000}},
		{samples(1, 2000), Choice{4, 2_000_000}},
		{Batch{Tokens: 300, Samples: 9, Keys: 1000}, Choice{2, 950_000}},
	} {
		if got, err := Choose(smallProfile, c.batch, smallOptions.Budget); got != c.want || err != nil {
			t.Errorf("%+v: got %+v, %v; want %+v", c.batch, got, err, c.want)
		}
	}
}

func TestALargerProbeOverrulesOneThatItContradicts(t *testing.T) {
	profile, larger := smallProfile, small.probe(samples(4, 50), 0, 0)
	larger.Peak *= 2
	profile.Probes = append(slices.Clone(profile.Probes), larger)
	if got, err := Choose(profile, samples(8, 50), 1e7); got != (Choice{0, 2 * larger.Peak}) || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestWithoutAContrastAnyMeasureOfABatchScalesItsMemory(t *testing.T) {
	seen := Batch{Tokens: 100, Samples: 2, Pairs: 100, Positions: 100, PaddedPairs: 100}
	profile := Profile{Probes: []Probe{{Batch: seen, Peak: 50, Layers: []int64{10}}}}
	for _, batch := range []Batch{{Tokens: 300}, {Pairs: 300}, {Positions: 300}, {PaddedPairs: 300}} {
		if got, err := Choose(profile, batch, 0); got.Peak != 150 || err != nil {
			t.Errorf("%+v: got %+v, %v", batch, got, err)
		}
	}
}

func TestUnobservedLayersTakeTheirScoresFromTheProfile(t *testing.T) {
	probes := []Probe{{Batch: samples(2, 50), Peak: 9000}, {Batch: samples(4, 25), Peak: 1000}}
	for pairBytes, want := range map[int64]int64{0: 1000, 2: 1000 + 2*(10_000-2500)*(1+copiesInBackward)} {
		if got, err := Choose(Profile{Probes: probes[1:], PairBytes: pairBytes}, samples(1, 100), 0); got.Peak != want || err != nil {
			t.Errorf("%d bytes a pair: got %+v, %v; want %d", pairBytes, got, err, want)
		}
	}
	if got, err := Choose(Profile{Probes: probes}, samples(1, 100), 0); got.Peak != 1000 || err != nil {
		t.Errorf("a difference between peaks counts as scores: %+v, %v", got, err)
	}
}

func TestTheOverheadComesFromTheClock(t *testing.T) {
	timed := func(nanos ...int64) Profile {
		p := Profile{}
		for i, tokens := range []int64{32, 256, 2048, 8192} {
			p.Probes = append(p.Probes, Probe{Batch: samples(1, tokens), Peak: 1, Nanos: nanos[i]})
		}
		return p
	}
	for _, c := range []struct {
		name    string
		profile Profile
		opts    Options
		want    int64
	}{
		{"a CPU, whose probes the meter slows by 500", timed(932, 1156, 2948, 9092), Options{OnCPU: true, IdleNanos: 400}, 400},
		{"a GPU that adds its overhead", timed(832, 1056, 2848, 8992), Options{IdleNanos: 832}, 800},
		{"a GPU that hides its overhead", timed(1600, 1600, 2048, 8192), Options{IdleNanos: 1600}, 200},
		{"no clock", timed(0, 0, 0, 0), Options{}, usualGPUOverhead},
	} {
		c.opts.Budget, c.opts.Longest, c.opts.StepTokens = 100, 10, 10
		if plan, err := NewPlan(c.profile, c.opts); plan.Overhead != c.want || err != nil {
			t.Errorf("%s: got %d, %v; want %d", c.name, plan.Overhead, err, c.want)
		}
	}
}

func TestTheCheckRefusesCorruptedPlans(t *testing.T) {
	want := []Range{{300, 0, 1000}, {400, 2, 1140}, {600, 3, 1210}, {1200, 4, 1280}}
	if plan, err := NewPlan(smallProfile, smallOptions); !slices.Equal(plan.Ranges, want) || err != nil {
		t.Fatalf("got %+v, %v", plan, err)
	}
	for name, corrupt := range map[string]func([]Range) []Range{
		"too large":       func(r []Range) []Range { r[3].Tokens++; return r },
		"too small":       func(r []Range) []Range { return r[:3] },
		"keeps too much":  func(r []Range) []Range { r[1].Recomputed--; return r },
		"keeps too few":   func(r []Range) []Range { r[1].Recomputed++; return r },
		"too many layers": func(r []Range) []Range { r[3].Recomputed++; return r },
		"out of order":    func(r []Range) []Range { r[0], r[1] = r[1], r[0]; return r },
	} {
		if Check(smallProfile, smallOptions, Plan{Ranges: corrupt(slices.Clone(want))}) == nil {
			t.Errorf("a plan that is %s has passed", name)
		}
	}
}

func TestNumbersOutOfRangeAreRefused(t *testing.T) {
	good := smallProfile.Probes[0]
	for i, profile := range []Profile{
		{}, {Probes: []Probe{{}}}, {Probes: []Probe{good}, Recomputable: 5},
		{Probes: []Probe{good, {Batch: good.Batch}}}, {Probes: []Probe{{Batch: good.Batch, Peak: -1}}},
	} {
		if _, err := NewPlan(profile, smallOptions); err == nil {
			t.Errorf("profile %d was accepted", i)
		}
	}
	if _, err := Choose(smallProfile, Batch{Tokens: -1}, 0); err == nil {
		t.Error("a negative batch was accepted")
	}
	if _, err := NewPlan(smallProfile, Options{}); err == nil {
		t.Error("empty options were accepted")
	}
}
