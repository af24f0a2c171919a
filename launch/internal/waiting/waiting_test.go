package waiting

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func newTestWatcher(ranks int) *Watcher { return NewWatcher(slices.Repeat([]string{"node"}, ranks)) }

// waitIn reports that a rank waits in a collective, and has finished all earlier ones.
func (w *Watcher) waitIn(rank int, group string, seq int64, members ...int) {
	w.addReport(rank, report{
		Groups: map[string][]int{group: members}, Arrived: map[string]int64{group: seq},
		Pending: []call{{Group: group, Seq: seq, Name: "all_reduce", Seconds: 9}},
	}, 0)
}

// However long a chain of groups is, and in whatever order its ranks are, the diagnosis finds the one rank that does not wait.
func TestAChainOfWaitsLeadsToItsCulprit(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		chain := rng.Perm(2 + rng.IntN(20))
		w := newTestWatcher(len(chain))
		for i, rank := range chain[1:] {
			w.waitIn(rank, string(rune('a'+i)), 1, rank, chain[rng.IntN(i+1)])
		}
		w.addReport(chain[0], report{Directory: "/job", Stack: stack{{"/env/site-packages/x.py", "f", 1}, {"/job/train.py", "main", 8}}}, 0)
		start, _ := w.Tick()
		d := w.Diagnose(start)
		if _, where := w.Describe(d); !slices.Equal(d.Culprits, chain[:1]) || where != "train.py:8" {
			t.Fatalf("chain %v: blamed %v at %q", chain, d.Culprits, where)
		}
	}
}

func TestRanksInTheSameStateShareAParagraph(t *testing.T) {
	w := newTestWatcher(1000)
	for rank := range 1000 {
		if rank != 7 {
			w.waitIn(rank, "the world", 3)
		}
	}
	text, _ := w.Describe(w.Diagnose(0))
	want := "rank 7 on node has not arrived\n  rank 7: has not imported torch\n" +
		"  ranks 0-6, 8-999: waiting in all_reduce, call 3 of the world, for rank 7"
	if text.String() != want {
		t.Errorf("got\n%s", text)
	}
}

func TestACallNeedsAnExitedRankOnlyIfThatIsCertain(t *testing.T) {
	const long = 60
	for name, c := range map[string]struct {
		call call
		want bool
	}{
		"a collective that it never made": {call{Group: "world", Seq: 2}, true},
		"a collective that it made":       {call{Group: "world", Seq: 1}, false},
		"a collective of a subgroup":      {call{Group: "pair", Seq: 1}, false},
		"a receive from a live rank":      {call{Group: "world", P2P: true, Peer: 1}, false},
		"a barrier of a subgroup":         {call{Name: "monitored_barrier", Members: []int{0, 1}}, false},
		"a barrier with it":               {call{Name: "monitored_barrier", Members: []int{0, 2}}, true},
		"a new group without it":          {call{Name: newGroupCall, Members: []int{0, 1}}, false},
		"a call with unknown members":     {call{Name: "destroy_process_group"}, false},
	} {
		w := newTestWatcher(3)
		c.call.Seconds = long
		w.addReport(0, report{Groups: map[string][]int{"world": nil, "pair": {0, 1}}, Pending: []call{c.call}}, 0)
		w.addReport(1, report{}, 0)
		w.addReport(2, report{Final: true, Arrived: map[string]int64{"world": 1}}, 0)
		w.RecordExit(2, "exited with status 0", false)
		if d := w.Diagnose(0); d.NeedsExitedRank != c.want {
			t.Errorf("rank 2 has finished, and rank 0 waits in %s: NeedsExitedRank is %v", name, d.NeedsExitedRank)
		}
	}
}

func TestDeadlocksOfSendsAndReceives(t *testing.T) {
	p2p := func(name string, peer int) call { return call{Group: "world", Name: name, P2P: true, Peer: peer} }
	barrier := call{Group: "world", Name: "barrier", Seq: 1}
	for _, c := range []struct {
		calls []call
		want  string
	}{
		{[]call{p2p("send", 1), p2p("send", 2), p2p("send", 0)}, "ranks 0-2 on node have made sends or receives that wait for each other"},
		{[]call{p2p("recv", -1), p2p("recv", -1)}, "ranks 0-1 on node have made sends or receives that wait for each other"},
		{[]call{barrier, p2p("send", 2), p2p("send", 1), p2p("recv", 1)}, "ranks 1-2 on node have made sends or receives that wait for each other"},
		{[]call{p2p("send", 1), p2p("recv", 0)}, "ranks 0-1 on node have made sends and receives that pair up"},
	} {
		w := newTestWatcher(len(c.calls))
		for rank, waitsIn := range c.calls {
			waitsIn.Seconds = 9
			w.addReport(rank, report{Groups: map[string][]int{"world": nil}, Pending: []call{waitsIn}}, 0)
		}
		if text, _ := w.Describe(w.Diagnose(0)); !strings.HasPrefix(text.String(), c.want) {
			t.Errorf("want %q, got\n%s", c.want, text)
		}
	}
}

// Each rank is on a node whose clock is hours off. Memory must not grow with the steps.
func TestWaitsAreAddedUp(t *testing.T) {
	const steps, ranks, step = 50_000, 4, 100_000
	for name, c := range map[string]struct {
		lateBy    func(n int64, rank int) int64
		slowest   int
		durations bool
	}{
		"one slow rank":     {func(_ int64, rank int) int64 { return int64(rank/3) * 30_000 }, 3, true},
		"arrivals alone":    {func(_ int64, rank int) int64 { return int64(rank/3) * 30_000 }, 3, false},
		"two equally slow":  {func(n int64, rank int) int64 { return int64(rank/2)*30_000 + (n+int64(rank))%2 }, -1, true},
		"each slow in turn": {func(n int64, rank int) int64 { return (n + int64(rank)) % 4 / 3 * 30_000 }, -1, true},
	} {
		w := NewWatcher([]string{"a", "b", "c", "d"})
		var want [ranks]float64
		for n := int64(1); n <= steps; n++ {
			var last int64
			for rank := range ranks {
				last = max(last, c.lateBy(n, rank))
			}
			for rank := range ranks {
				skew, wait, took := int64(rank)*3600e6, last-c.lateBy(n, rank), int64(-1)
				if want[rank] += seconds(wait); c.durations {
					took = wait + 500
				}
				done := map[string][][4]int64{"g": {{n, n*step + c.lateBy(n, rank) + skew, took, -1}}}
				w.addReport(rank, report{Sent: (n+1)*step + skew, Groups: map[string][]int{"g": nil}, Done: done}, (n+1)*step)
			}
		}
		totals := w.Totals()
		for rank, r := range totals.Ranks {
			if r.WaitedSeconds < 0.999*want[rank] || r.WaitedSeconds > 1.001*want[rank] || len(r.Timeline) > maxBins {
				t.Errorf("%s: rank %d waited %v s in %d bins, want %v", name, rank, r.WaitedSeconds, len(r.Timeline), want[rank])
			}
		}
		if totals.Slowest != c.slowest || len(w.counter.incomplete["g"]) > 0 {
			t.Errorf("%s: the slowest is %d, want %d; %d collectives are incomplete", name, totals.Slowest, c.slowest, len(w.counter.incomplete["g"]))
		}
	}
}

// Rank 0 waits for rank 1 from second 1 to second 11. Rank 2 is in another group, and reports last.
func TestASuspensionOfTheWholeJobIsLeftOut(t *testing.T) {
	const second = 1_000_000
	suspended := spans{{2 * second, 10 * second}}
	for name, c := range map[string]struct {
		suspensions     [3]spans
		finished        bool // rank 2, before the suspension
		seconds, waited float64
	}{
		"all ranks":          {[3]spans{suspended, suspended, suspended}, false, 2, 2},
		"all that still run": {[3]spans{suspended, suspended, nil}, true, 2, 2},
		"only the late rank": {[3]spans{nil, suspended, nil}, false, 10, 10},
		"only ranks 0 and 1": {[3]spans{suspended, suspended, nil}, false, 10, 2},
	} {
		w := newTestWatcher(3)
		w.addReport(2, report{Sent: second, Final: c.finished}, second)
		for rank, called := range []int64{second, 11 * second} {
			done := map[string][][4]int64{"g": {{1, called, 11*second - called, -1}}}
			w.addReport(rank, report{Sent: 12 * second, Groups: map[string][]int{"g": {0, 1}}, Done: done, Suspensions: c.suspensions[rank]}, 12*second)
		}
		if !c.finished {
			w.addReport(2, report{Sent: 12 * second, Suspensions: c.suspensions[2]}, 12*second)
		}
		if got := w.Totals(); got.Seconds != c.seconds || got.Ranks[0].WaitedSeconds != c.waited || got.Ranks[1].AwaitedSeconds != c.waited {
			t.Errorf("%s: rank 0 waited %v of %v s, want %v of %v", name, got.Ranks[0].WaitedSeconds, got.Seconds, c.waited, c.seconds)
		}
	}
}

// A rank's program can write anything to its pipes.
func FuzzReceive(f *testing.F) {
	seed, _ := json.Marshal(report{
		Groups: map[string][]int{"g": {0, 1}}, Done: map[string][][4]int64{"g": {{1, 5, 9, -1}}}, Loader: &loaderTotals{1, 5, 2, 3, 4}, Suspensions: spans{{6, 8}},
		Pending: []call{{Group: "g", P2P: true, Peer: 1, Seconds: 5}, {Name: newGroupCall, Members: []int{0, 1}}}, Stack: stack{{"<a>", "f", 1}},
		Handling: &exception{"ValueError", stack{{"a.py", "f", 2}}},
	})
	f.Add(string(seed), strings.Replace(string(seed), "5,9", "9,2", 1), "Stack (most recent call first):\n  File \"a.py\", line 3 in f\n")
	f.Fuzz(func(t *testing.T, first, second, dump string) {
		w := newTestWatcher(2)
		w.Receive(0, ReportPipe, []byte(first+"\n"))
		w.Receive(1, ReportPipe, []byte(second+"\n"))
		for range 2 + len(dump)%4 {
			w.Tick()
		}
		d := w.Diagnose(0)
		w.Receive(0, StackPipe, []byte(dump))
		w.Describe(d)
		w.DescribeExceptions()
		if slowest := w.Totals().Slowest; slowest < -1 || slowest > 1 || slices.ContainsFunc(d.Culprits, func(r int) bool { return r < 0 || r > 1 }) {
			t.Errorf("the slowest is %d, and the culprits %v", slowest, d.Culprits)
		}
	})
}
