package pack

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

const (
	// polishWork is the number of items that polishing a schedule may look at in all.
	polishWork = 1 << 22
	// A round is worth polishing if its waiting is over 1/worthPolishing of the epoch's time.
	worthPolishing = 200_000
	// A round is even if its costliest batch is within 1/evenEnough of its mean.
	evenEnough = 2000
)

// polish evens out the rounds that wait the most, by moving items within each.
func (s *schedule) polish() {
	worth := s.total().cost / int64(s.Ranks) / worthPolishing
	var rounds [][]int32
	for round := range slices.Chunk(s.batches, s.Ranks) {
		top := s.patterns[*extreme(round, func(b int32) int64 { return s.patterns[b].cost })].cost
		if top <= worth {
			break // and so are all that follow
		}
		if top-s.sum(round).cost/int64(s.Ranks) > max(worth, top/evenEnough) {
			for i, b := range round {
				round[i] = int32(detach(&s.patterns, int(b)))
			}
			rounds = append(rounds, round)
		}
	}
	parallel.Each(parallel.Split(len(rounds), 1), func(_ int, span parallel.Span) {
		for _, round := range rounds[span.Low:span.High] {
			s.even(s.patterns, round, polishWork/len(rounds))
		}
	})
}

// even makes trades between a round's costliest batch and its cheaper ones, until the round
// is even, no trade helps or the work is spent. No pattern of the round may have copies.
func (p problem) even(patterns []pattern, round []int32, work int) {
	batches := make([]*pattern, len(round))
	var total int64
	for i, b := range round {
		batches[i], total = &patterns[b], total+patterns[b].cost
		slices.Sort(batches[i].kinds)
	}
	mean := total / int64(len(round))
	t := trader{problem: p, work: work}
	for traded := true; traded; {
		slices.SortStableFunc(batches, func(a, b *pattern) int { return cmp.Compare(a.cost, b.cost) })
		t.work -= len(batches)
		heavy := batches[len(batches)-1]
		traded = slices.ContainsFunc(batches, func(light *pattern) bool {
			return t.work > 0 && heavy.cost-max(mean, light.cost) > mean/evenEnough && t.trade(heavy, light)
		})
	}
}

// A trader exchanges items between two batches, whose kinds it keeps sorted.
type trader struct {
	problem
	work       int
	back, best []int // positions in the light batch, descending
}

// trade moves one item from heavy to light, and none, one or several shorter ones back, if
// that lowers the greater cost. Between full batches only the last will do: the same
// tokens cost less as several samples than as one.
func (t *trader) trade(heavy, light *pattern) bool {
	gap := heavy.cost - light.cost
	give, gain := none, gap/64 // smaller gains are not worth the work
	for i := len(heavy.kinds) - 1; i >= 0 && gain < gap/3; i-- {
		if i > 0 && heavy.kinds[i-1] == heavy.kinds[i] {
			continue
		}
		item := t.kinds[heavy.kinds[i]].load
		for _, want := range [...]struct{ each, cost int64 }{
			{item.tokens, item.cost - gap/2},
			{item.tokens - 1, item.cost - gap/8},
			{item.tokens * 7 / 8, item.cost},
			{item.tokens / 2, item.cost},
			{item.tokens / 8, item.cost},
		} {
			change := item.minus(t.gather(light, want.each, item.tokens, want.cost))
			if g := min(change.cost, gap-change.cost); g > gain && t.fits(light.plus(change)) && t.fits(heavy.minus(change)) {
				give, gain = i, g
				t.back, t.best = t.best, t.back
			}
		}
	}
	if give == none {
		return false
	}
	given := t.remove(heavy, give)
	for _, i := range t.best {
		t.add(heavy, t.remove(light, i))
	}
	t.add(light, given)
	slices.Sort(heavy.kinds)
	slices.Sort(light.kinds)
	return true
}

// gather picks items from a batch into t.back, longest first, within limits on the tokens
// of each and on the tokens and cost of all. It returns their load.
func (t *trader) gather(from *pattern, each, tokens, cost int64) (sum load) {
	t.back = t.back[:0]
	for end := len(from.kinds); ; {
		t.work--
		end, _ = slices.BinarySearchFunc(from.kinds[:end], sum, func(k int32, sum load) int {
			if item := t.kinds[k]; item.tokens > min(each, tokens-sum.tokens) || item.cost > cost-sum.cost {
				return 1
			}
			return -1
		})
		if end--; end < 0 {
			return sum
		}
		t.back, sum = append(t.back, end), sum.plus(t.kinds[from.kinds[end]].load)
	}
}
