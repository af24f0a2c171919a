package collective

import (
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/ints"
)

// A search decides, for each pair of tasks that share an actor, which goes first. Each decision
// narrows the windows in which tasks can start if all must end before the best makespan so far,
// and that forces other pairs. It turns first to pairs with narrow windows that have often led to
// a dead end, tries the best schedule's choice first, and restarts ever more rarely.
//
// This is the light model of Grimes, Hebrard and Malapert, "Closing the Open Shop" (2009). Unlike
// a dispatch it can leave an actor waiting on purpose, and it can prove a schedule the shortest.
type search struct {
	*problem
	work *budget
	best schedule

	pairs     []pair
	pairsOf   lists   // by task
	open      []int32 // the pairs, with the undecided ones first
	undecided int

	windows []window // by task
	trail   []change // for undoing
	changed []int32  // tasks whose windows have narrowed since their pairs were last revised
	queued  []bool   // by task

	deadEnds int // left until the next restart
}

type pair struct {
	first, second int32 // in this order once it is decided
	place         int32 // in open
	weight        int32 // one more than the dead ends that it met
}

// A window is when a task may start.
type window struct {
	earliest, latest int64
	chain            int // how many tasks, each pushing the next, account for earliest
}

type change struct {
	task int32
	old  window
}

// An outcome is how a part of the search ends.
type outcome int

const (
	exhausted outcome = iota // it holds no shorter schedule
	improved
	abandoned
)

// searchExactly returns the shortest schedule that it finds, and a lower bound that is that
// schedule's makespan if none can be shorter.
func (p *problem) searchExactly(from schedule, bound int64, work *budget) (schedule, int64) {
	s := newSearch(p, from, work)
	for limit := 100; s.best.makespan > bound && work.left(); {
		s.deadEnds = limit
		switch s.restart() {
		case exhausted:
			bound = s.best.makespan
		case abandoned:
			limit += limit / 8
		}
	}
	return s.best, bound
}

// conflicts counts the pairs of tasks that share an actor, once for each such actor.
func (p *problem) conflicts() (pairs int) {
	for a := range int32(len(p.names)) {
		n := len(p.tasks.of(a))
		pairs += n * (n - 1) / 2
	}
	return pairs
}

func newSearch(p *problem, from schedule, work *budget) *search {
	s := &search{problem: p, work: work, best: from, windows: make([]window, len(p.cost)), queued: make([]bool, len(p.cost))}
	var members lists
	add := func(first, second int32) {
		s.pairs = append(s.pairs, pair{first, second, int32(len(s.pairs)), 1})
		members.values = append(members.values, first, second)
		members.end()
	}
	pairedWith := make([]int32, len(p.cost))
	for t := range int32(len(p.cost)) {
		for _, a := range p.actors.of(t) {
			for _, other := range p.tasks.of(a) {
				if other < t && pairedWith[other] != t {
					pairedWith[other] = t
					add(other, t)
				}
			}
		}
	}
	s.undecided = len(s.pairs)
	// Dependencies are pairs too, which stay decided.
	for t := range int32(len(p.cost)) {
		for _, other := range p.after.of(t) {
			add(other, t)
		}
	}
	s.open, s.pairsOf = ints.Indices(len(s.pairs)), members.transpose(len(p.cost))
	return s
}

// restart searches from the top for a schedule that is shorter than the best.
func (s *search) restart() outcome {
	defer s.undo(0, s.undecided)
	for t := range int32(len(s.cost)) {
		if !s.narrow(t, window{s.head[t] - s.cost[t], s.best.makespan - 1 - s.tail[t], 0}) {
			return exhausted
		}
	}
	return s.descend()
}

func (s *search) descend() outcome {
	consistent := s.propagate()
	switch {
	case s.deadEnds <= 0 || !s.work.left():
		return abandoned
	case !consistent:
		return exhausted
	case s.undecided == 0:
		// Of tasks that start together, those that cost nothing go first.
		s.best = s.timed(sortedBy(s.given, func(t int32) int64 { return 2*s.windows[t].earliest + min(s.cost[t], 1) }))
		return improved
	}
	pair := s.hardest()
	first, second := pair.first, pair.second
	if s.best.starts[second] < s.best.starts[first] {
		first, second = second, first
	}
	trail, undecided := len(s.trail), s.undecided
	for range 2 {
		s.decide(pair, first, second)
		s.enqueue(first)
		if result := s.descend(); result != exhausted {
			return result
		}
		s.undo(trail, undecided)
		first, second = second, first
	}
	return exhausted
}

// hardest returns the undecided pair with the least room for each dead end that it met.
func (s *search) hardest() (hardest *pair) {
	s.work.spend(s.undecided)
	shift := max(bits.Len64(uint64(s.best.makespan))-28, 0) // keeps the products within 64 bits
	leastRoom, itsWeight := int64(1), int64(0)
	for _, i := range s.open[:s.undecided] {
		pair := &s.pairs[i]
		a, b := s.windows[pair.first], s.windows[pair.second]
		room := (a.latest-a.earliest+b.latest-b.earliest)>>shift + 2
		if room*itsWeight < leastRoom*int64(pair.weight) {
			hardest, leastRoom, itsWeight = pair, room, int64(pair.weight)
		}
	}
	return hardest
}

func (s *search) decide(pair *pair, first, second int32) {
	s.undecided--
	place, last := pair.place, int32(s.undecided)
	s.pairs[s.open[last]].place, pair.place = place, last
	s.open[place], s.open[last] = s.open[last], s.open[place]
	pair.first, pair.second = first, second
}

// propagate revises pairs until no window narrows, and reports whether all tasks still fit.
func (s *search) propagate() bool {
	for i := 0; i < len(s.changed) && s.work.left(); i++ {
		t := s.changed[i]
		s.queued[t] = false
		s.work.spend(len(s.pairsOf.of(t)))
		for _, n := range s.pairsOf.of(t) {
			if pair := &s.pairs[n]; !s.revise(pair) {
				pair.weight++
				s.deadEnds--
				return false
			}
		}
	}
	s.changed = s.changed[:0]
	return true
}

func (s *search) revise(pair *pair) bool {
	a, b := pair.first, pair.second
	if int(pair.place) < s.undecided {
		if s.windows[a].earliest+s.cost[a] > s.windows[b].latest {
			a, b = b, a
		} else if s.windows[b].earliest+s.cost[b] <= s.windows[a].latest {
			return true
		}
		s.decide(pair, a, b)
	}
	first, second, gap := s.windows[a], s.windows[b], s.cost[a]
	return (first.earliest+gap <= second.earliest || s.narrow(b, window{first.earliest + gap, second.latest, first.chain + 1})) &&
		(second.latest-gap >= first.latest || s.narrow(a, window{first.earliest, second.latest - gap, first.chain}))
}

// narrow gives a task a new window, unless that is empty. A chain longer than the list of tasks
// has gone round a cycle, which would empty the window too, but perhaps in very small steps.
func (s *search) narrow(t int32, w window) bool {
	if w.earliest > w.latest || w.chain >= len(s.cost) {
		return false
	}
	s.trail = append(s.trail, change{t, s.windows[t]})
	s.windows[t] = w
	s.enqueue(t)
	return true
}

func (s *search) enqueue(t int32) {
	if !s.queued[t] {
		s.queued[t], s.changed = true, append(s.changed, t)
	}
}

// undo goes back to when the trail was this long and this many pairs were undecided.
func (s *search) undo(trail, undecided int) {
	for _, c := range slices.Backward(s.trail[trail:]) {
		s.windows[c.task] = c.old
	}
	for _, t := range s.changed {
		s.queued[t] = false
	}
	s.trail, s.undecided, s.changed = s.trail[:trail], undecided, s.changed[:0]
}
