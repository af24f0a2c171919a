package chunk_test

import (
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/chunk"
)

// play runs a script: "+1" adds, "-1" removes, "=1" expects that top, and "none" expects none.
func play(t *testing.T, s chunk.Scheduler, script string) {
	t.Helper()
	for i, word := range strings.Fields(script) {
		n, _ := strconv.Atoi(word[1:])
		top, ok := s.Top()
		switch id := chunk.ID(n); {
		case word[0] == '+':
			s.Add(id)
		case word[0] == '-':
			s.Remove(id)
		case word == "reset":
			s.Reset()
		case word == "clear":
			s.Clear()
		case word == "step":
			if err := s.Step(); err != nil {
				t.Fatalf("word %d: %v", i, err)
			}
		case word == "none" && !ok, word[0] == '=' && ok && top == id:
		default:
			t.Fatalf("word %d: want %s, but the top is %d, %v", i, word, top, ok)
		}
	}
}

// The first script of each of these tests is the scenario that ColossalAI's Elixir holds its schedulers to.

func TestFIFO(t *testing.T) {
	s := new(chunk.FIFOScheduler)
	play(t, s, "reset +0 +1 +2 +0 =0  -0 =1  -0 =1  +0 =1  -1 =2  -2 =0")
	play(t, s, "step =0 clear none +2 +0 =2 reset none -1 none")
}

func TestPrefetch(t *testing.T) {
	s := chunk.NewPrefetchScheduler([][]chunk.ID{{0}, {1}, {2}, {0}, {0}, {1}, {2}, {2}, {1}, {0}})
	play(t, s, `reset
		step +0 =0
		step +1 =1
		step +2 =2
		-0 step +0 =2
		-0 step +0 =0 -0
		-1 step +1 =1
		-2 step +2 =1
		-2 step +2 =2 -2 +0
		-1 step +1 =1 -1
		-0 step +0 =0
		-0 clear none`)
	if err := s.Step(); !errors.Is(err, chunk.ErrPastEnd) {
		t.Errorf("a step past the end: %v", err)
	}
	play(t, s, "+0 +1 =1 reset none +0 +1 =1 step =0 clear +0 +1 =0")
}

func TestEmptyTraceHasNoStep(t *testing.T) {
	for _, s := range []chunk.Scheduler{chunk.NewPrefetchScheduler(nil), chunk.NewLoopScheduler(nil)} {
		play(t, s, "+3 +4 =4")
		if err := s.Step(); !errors.Is(err, chunk.ErrPastEnd) {
			t.Errorf("got %v", err)
		}
	}
}

func TestPrefetchAgreesWithBruteForce(t *testing.T) {
	ids := rapid.Custom(func(t *rapid.T) chunk.ID { return chunk.ID(rapid.IntRange(0, 5).Draw(t, "id")) })
	rapid.Check(t, func(t *rapid.T) {
		trace := rapid.SliceOfN(rapid.SliceOfN(ids, 0, 3), 1, 8).Draw(t, "trace")
		loops := rapid.Bool().Draw(t, "loops")
		s := chunk.NewPrefetchScheduler(trace)
		if loops {
			s = chunk.NewLoopScheduler(trace)
		}
		now, present := -1, map[chunk.ID]bool{}
		nextUse := func(id chunk.ID) int {
			for step := now + 1; step < len(trace) || loops && step <= now+len(trace); step++ {
				if slices.Contains(trace[step%len(trace)], id) {
					return step
				}
			}
			return math.MaxInt
		}
		t.Repeat(map[string]func(*rapid.T){
			"add":    func(t *rapid.T) { id := ids.Draw(t, "id"); s.Add(id); present[id] = true },
			"remove": func(t *rapid.T) { id := ids.Draw(t, "id"); s.Remove(id); delete(present, id) },
			"step": func(t *rapid.T) {
				err := s.Step()
				if ended := !loops && now+1 == len(trace); ended != (err != nil) {
					t.Fatalf("after step %d: %v", now, err)
				} else if !ended {
					now++
				}
			},
			"": func(t *rapid.T) {
				want := chunk.ID(-1)
				for id := range chunk.ID(6) {
					if present[id] && (want < 0 || nextUse(id) >= nextUse(want)) {
						want = id
					}
				}
				if top, ok := s.Top(); ok != (want >= 0) || ok && top != want {
					t.Fatalf("the top is %d, %v; want %d", top, ok, want)
				}
			},
		})
	})
}
