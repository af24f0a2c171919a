package pack

import (
	"slices"
	"sort"
)

// These were tuned on the Mooncake and Wikipedia lengths, on 2 to 64 ranks of 8,192 to 131,072 tokens.
const (
	// A rank may leave so many equal shares of the round's free room unused. The first ranks have
	// the deepest tokens, and gain the most by holding few.
	roomShares = 4
	// The thousandths of the budget that are kept for each later rank, which can then come out
	// right without cutting a short sample.
	keptRoom = 5
	// The thousandths of the deadline for which a rank may be idle, if that saves a cut.
	idleLimit = 50
)

// A sweep fills the ranks of a round one after another, each up to a deadline.
//
// A full rank must come out right in both tokens and time. Tokens cost more the deeper they lie
// in their sample, so a rank takes the deepest that are left, and makes up its tokens with the
// shallowest, as in Walker's alias method. Cutting from the end leaves a sample's beginning, which
// is as good as a shorter sample and needs no fetching.
type sweep struct {
	*cutter
	deadline int64
	crowded  bool // whether a rank came to MaxSamples, in this sweep or an earlier one

	pool   []rest // deepest first
	left   int64  // the tokens that no rank has taken
	light  []load // light[n] is the sum over the pool's last n
	memory []rest

	open       load  // the rank being filled
	want, need int64 // the tokens that it should have, and that it must

	pieces []piece
	ends   []int // of each rank's
}

// A rest is what no rank has taken yet of an item.
type rest struct {
	piece
	samples int64
	cost    int64 // with fetching
	depth   int64 // of its last token
}

func (c *cutter) restOf(p piece) rest {
	it := &c.items[p.item]
	return rest{p, it.samples, c.costOf(p), it.depth(p.to - 1)}
}

func (a *rest) load() load { return load{a.tokens(), a.samples, a.cost} }

func (p piece) head(tokens int64) piece { return piece{p.item, span{p.from, p.from + tokens}} }
func (p piece) tail(tokens int64) piece { return piece{p.item, span{p.to - tokens, p.to}} }

// costOf returns the time of a piece on a rank that has no other of its item.
func (c *cutter) costOf(p piece) int64 {
	if p.from == p.to {
		return 0
	}
	it := &c.items[p.item]
	return it.work(p.span, &c.Cost) + c.Cost.Fetch*c.Cost.visible(it.depth(p.from))
}

// costOfBoth returns the time of two pieces on one rank, which need not fetch what it holds.
func (c *cutter) costOfBoth(head, tail piece) int64 {
	cost := c.costOf(head) + c.costOf(tail)
	oneSample := head.item == tail.item && c.items[head.item].samples == 1
	if oneSample && min(head.tokens(), tail.tokens()) > 0 && c.Cost.visible(tail.from) == tail.from {
		cost -= c.Cost.Fetch * head.to
	}
	return cost
}

// run returns the time of the slowest rank, which only for the last can be past the deadline.
// It reports whether all batches are within budget. Each rank is first dealt so many of the
// shallowest items.
func (s *sweep) run(c *cutter, all []rest, dealt int, deadline int64) (time int64, ok bool) {
	s.cutter, s.deadline = c, deadline
	s.memory, s.pieces, s.ends, s.left = append(s.memory[:0], all...), s.pieces[:0], s.ends[:0], 0
	s.pool = s.memory[:len(all)-dealt*s.Ranks]
	for i := range all {
		s.left += all[i].tokens()
	}
	budget := int64(s.MaxTokens)
	for later := int64(s.Ranks - 1); later >= 0; later-- {
		s.open, s.need = load{}, s.left-later*budget
		for i := len(all) - 1 - int(later); i >= len(all)-dealt*s.Ranks; i -= s.Ranks {
			s.take(&all[i])
		}
		if later > 0 {
			free := max(0, budget-s.need-later*perMille(budget, keptRoom))
			s.want = budget - min(free, free*roomShares/(later+1))
			s.fill()
		}
		for later == 0 && len(s.pool) > 0 {
			s.takeWhole(0)
		}
		s.crowded = s.crowded || s.open.samples >= int64(s.MaxSamples)-1
		if !s.fits(s.open) || s.left > later*budget {
			return 0, false
		}
		time, s.ends = max(time, s.open.cost), append(s.ends, len(s.pieces))
	}
	return time, true
}

// result returns the pieces on each rank.
func (s *sweep) result() [][]piece {
	pieces, low := slices.Clone(s.pieces), 0
	ranks := make([][]piece, len(s.ends))
	for rank, high := range s.ends {
		ranks[rank], low = pieces[low:high], high
	}
	return ranks
}

// fill takes the deepest items that fit whole, and then completes the rank.
func (s *sweep) fill() {
	s.light = append(s.light[:0], load{})
	for n := 0; n < len(s.pool) && s.light[n].tokens < s.want; n++ {
		s.light = append(s.light, s.light[n].plus(s.pool[len(s.pool)-1-n].load()))
	}
	for first := true; len(s.pool) > 0; first = false {
		i := 0
		if !s.affords(s.pool[0].load()) {
			if first || s.pool[0].cost > s.deadline {
				s.complete(true)
				return
			}
			heavy := len(s.pool) - s.lightItems(s.want-s.open.tokens)
			if i = sort.Search(heavy, func(i int) bool { return s.affords(s.pool[i].load()) }); i >= heavy {
				s.complete(s.deadline-s.projected(load{}) > perMille(s.deadline, idleLimit))
				return
			}
		}
		s.takeWhole(i)
	}
}

// lightItems returns how many of the shallowest items it takes to make up so many tokens.
func (s *sweep) lightItems(tokens int64) int {
	return sort.Search(min(len(s.light)-1, len(s.pool)), func(n int) bool { return s.light[n].tokens >= tokens })
}

// projected returns the time of the open rank if it takes a load, and then the shallowest tokens
// until it has as many as it should.
func (s *sweep) projected(more load) int64 {
	with := s.open.plus(more)
	missing := s.want - with.tokens
	if missing <= 0 {
		return with.cost
	}
	n := s.lightItems(missing) - 1
	last := &s.pool[len(s.pool)-1-n]
	return with.cost + s.light[n].cost + s.costOf(last.head(min(missing-s.light[n].tokens, last.tokens())))
}

func (s *sweep) affords(more load) bool {
	return s.fits(s.open.plus(more)) && s.projected(more) <= s.deadline
}

// complete makes up the open rank's tokens with the shallowest items and, if it may cut, its time
// with the end of the deepest. That end is sized last, so that the others can stay whole.
func (s *sweep) complete(cut bool) {
	deepest := s.pool[0]
	var reserved load
	if cut {
		tail := func(n int64) load { return load{n, deepest.samples, s.costOf(deepest.tail(n))} }
		reserved = tail(most(deepest.tokens(), func(n int64) bool { return s.affords(tail(n)) }))
	}
	for last := len(s.pool) - 1; last > 0; last-- {
		with, next := s.open.plus(reserved), s.pool[last].load()
		enough := with.tokens >= s.want || with.tokens >= s.need && with.tokens+next.tokens/2 > s.want
		if enough || !s.fits(with.plus(next)) || s.open.cost+next.cost > s.deadline {
			break
		}
		s.takeWhole(last)
	}

	var tail int64
	if cut && s.open.samples+deepest.samples <= int64(s.MaxSamples) {
		tail = s.longestTail(deepest.piece)
	}
	if s.open.tokens+tail >= s.need {
		s.takeEnds(0, 0, tail)
	} else {
		s.completeWithHead(deepest, tail)
	}
}

// completeWithHead is for a rank whose tokens no whole item makes up. The beginning of the
// shallowest does, and leaves time for at most so many last tokens of the deepest.
func (s *sweep) completeWithHead(deepest rest, tail int64) {
	missing, source := s.want-s.open.tokens, len(s.pool)-1
	shallow := s.pool[source]
	head := func(tail int64) int64 { return min(missing-tail, shallow.tokens()) }
	tail = most(min(tail, missing), func(n int64) bool {
		return s.open.cost+s.costOfBoth(shallow.head(head(n)), deepest.tail(n)) <= s.deadline
	})
	samples := s.open.samples + shallow.samples
	if source > 0 && tail > 0 {
		samples += deepest.samples
	}
	if samples <= int64(s.MaxSamples) {
		s.takeEnds(source, head(tail), tail)
	}
}

// longestTail returns how many of a piece's last tokens the open rank can take. It cuts a group
// between two rows if it can do so nearby, since no sample is then cut, and less is fetched.
func (s *sweep) longestTail(p piece) int64 {
	limit := min(p.tokens(), int64(s.MaxTokens)-s.open.tokens)
	idle := func(n int64) int64 { return s.deadline - s.open.cost - s.costOf(p.tail(n)) }
	tail := most(limit, func(n int64) bool { return idle(n) >= 0 })
	it := &s.items[p.item]
	if len(it.rows) == 1 || tail == p.tokens() {
		return tail
	}
	row := &it.rows[it.holder(p.to-tail-1)]
	if longer := p.to - row.offset; longer <= limit && idle(longer) >= 0 {
		return longer
	}
	if shorter := p.to - row.end(); shorter > 0 && s.open.tokens+shorter >= s.need && idle(shorter) <= perMille(s.deadline, idleLimit) {
		return shorter
	}
	return tail
}

func (s *sweep) take(r *rest) {
	s.pieces, s.open, s.left = append(s.pieces, r.piece), s.open.plus(r.load()), s.left-r.tokens()
}

func (s *sweep) takeWhole(i int) {
	s.take(&s.pool[i])
	s.remove(i)
}

// takeEnds takes the first tokens of one item in the pool, and the last of the deepest.
func (s *sweep) takeEnds(i int, headTokens, tailTokens int64) {
	head, tail := s.pool[i].head(headTokens), s.pool[0].tail(tailTokens)
	s.open.cost += s.costOfBoth(head, tail)
	for _, p := range [...]piece{head, tail} {
		if p.tokens() > 0 {
			s.pieces, s.left = append(s.pieces, p), s.left-p.tokens()
		}
	}
	if i == 0 {
		s.shorten(0, span{head.to, tail.from})
		return
	}
	s.shorten(i, span{head.to, s.pool[i].to})
	s.shorten(0, span{s.pool[0].from, tail.from})
}

// shorten leaves a span of an item in the pool, and moves it back to where it now belongs.
func (s *sweep) shorten(i int, to span) {
	if to.tokens() == 0 {
		s.remove(i)
		return
	}
	shorter := s.restOf(piece{s.pool[i].item, to})
	deeper := sort.Search(len(s.pool)-i-1, func(n int) bool { return s.pool[i+1+n].depth <= shorter.depth })
	copy(s.pool[i:], s.pool[i+1:][:deeper])
	s.pool[i+deeper] = shorter
}

// remove closes the gap from the nearer end, which is where most items are taken.
func (s *sweep) remove(i int) {
	if i < len(s.pool)/2 {
		copy(s.pool[1:], s.pool[:i])
		s.pool = s.pool[1:]
	} else {
		s.pool = append(s.pool[:i], s.pool[i+1:]...)
	}
}
