package pack

import (
	"cmp"
	"math"
	"slices"
	"sort"

	"github.com/lockstep/lockstep/internal/heap"
	"github.com/lockstep/lockstep/internal/ints"
)

// A branch is the consecutive items of the line that have some prefix in common.
type branch struct {
	part
	items    []part
	branches []branch // costliest first; none for a single item
	own      int64    // the tokens that only one row has, which the branch adds to any batch
}

// A tree is a branch that shares nothing with the other items.
type tree struct {
	branch
	size int       // the index of the range of batch sizes in which the tree is quickest
	runs []lineRun // the batches that the tree would make in that range, if it needs a slow one or several
}

// plant finds the trees of the line, costliest first.
func (s *stepSearch) plant() (forest []tree) {
	links := make([]int64, len(s.items)) // the tokens that each item shares with the one before
	for i := 1; i < len(links); i++ {
		links[i] = s.saving(s.items[i-1].rows[0], s.items[i].rows[0]).tokens
	}
	branches, fastest := s.branchesAt(0, s.items, links), s.clock.fastest()
	forest = make([]tree, len(branches))
	for i, b := range branches {
		forest[i] = tree{branch: b, size: fastest}
		if s.price(b.bulk).tokens > int64(s.clock.sizes[fastest].Tokens) {
			s.chooseSize(&forest[i])
		}
	}
	return forest
}

// branchesAt parts items wherever neighbours share no more than so many tokens.
func (s *stepSearch) branchesAt(depth int64, items []part, links []int64) (branches []branch) {
	for low, high := 0, 1; low < len(items); low, high = high, high+1 {
		for high < len(items) && links[high] > depth {
			high++
		}
		b := branch{part: items[low], items: items[low:high]}
		if high > low+1 {
			b.rows = nil
			for _, item := range b.items {
				b.rows = append(b.rows, item.rows...)
			}
			slices.Sort(b.rows)
			b.bulk, b.branches = s.measure(b.rows), s.branchesAt(slices.Min(links[low+1:high]), b.items, links[low:high])
		}
		for _, row := range b.rows {
			b.own += s.whole[row].tokens - s.prefixes.longest(row)
		}
		branches = append(branches, b)
	}
	slices.SortStableFunc(branches, func(a, b branch) int { return cmp.Compare(b.whole.cost-b.saved.cost, a.whole.cost-a.saved.cost) })
	return branches
}

// chooseSize lets a tree grow into a slower range only if that saves more than it costs.
func (s *stepSearch) chooseSize(t *tree) {
	least, longest := int64(math.MaxInt64), 2*s.minTime
	for size := t.size; size < len(s.clock.sizes); size++ {
		runs, time, fullest := s.cutLine(t.items, longest, s.clock.sizes[size].Tokens), int64(0), int64(0)
		for _, r := range runs {
			time, fullest = time+r.time, max(fullest, r.tokens)
		}
		if time < least {
			least, t.size, t.runs = time, size, runs
		}
		if len(runs) == 1 || s.Ranks > 1 && len(runs) <= s.Ranks && 2*fullest <= int64(s.clock.sizes[size].Tokens) {
			return // Larger batches would hold no more.
		}
	}
}

// wantedBatches estimates how many batches the step would have if ranks needed no equal numbers.
func (s *stepSearch) wantedBatches() (batches int) {
	var loose int64 // tokens that any batch of the fastest size can take
	fast := int64(s.clock.sizes[s.clock.fastest()].Tokens)
	for _, t := range s.forest {
		if t.runs == nil {
			loose += s.price(t.bulk).tokens
		}
		for _, r := range t.runs {
			if r.tokens > fast {
				batches++
			} else {
				loose += r.tokens
			}
		}
	}
	return batches + int(ints.CeilDiv(loose, fast))
}

// placeForest places the trees under a few deadlines, and returns the quickest draft, or nil if
// the items do not fit. An early deadline divides trees, and a late one leaves ranks waiting.
func (s *stepSearch) placeForest(accum int) (best *draft) {
	const deadlines = 3
	deadline := s.minTime
	if s.Ranks == 1 {
		deadline = never - 1
	}
	for attempt := range deadlines {
		d := s.placeBy(deadline, accum)
		if d == nil {
			break
		}
		if best == nil || d.time() < best.time() {
			best = d
		}
		var mean int64
		for _, time := range d.times {
			mean += time / int64(s.Ranks)
		}
		isLevel := d.time()-mean <= mean/closeEnough && deadline >= mean
		if s.Ranks == 1 || len(s.forest) == len(s.items) || isLevel {
			break
		}
		if attempt == 0 {
			deadline = mean
		} else {
			deadline = mean + (best.time()-mean)/2 + perMille(mean, divideGain)
		}
	}
	return best
}

// A placer gives each branch, from the costliest, to the batch where it adds the least time. A
// branch that would take a rank past the deadline, or outgrow its range, is placed in smaller ones.
type placer struct {
	*draft
	deadline int64
	size     int       // of the present tree
	recent   []int     // the last few batches that got a part of the present tree
	ranks    heap.Heap // by time, with outdated entries
	limit    int       // the work after which only an item that fits nowhere else is tried on all ranks
}

func (s *stepSearch) placeBy(deadline int64, accum int) *draft {
	p := placer{draft: s.newDraft(accum), deadline: deadline, limit: s.work + searchWork + searchWorkPerRow/4*len(s.lengths)}
	p.ranks = p.rankQueue()
	for i := range s.forest {
		if p.size, p.recent = s.forest[i].size, p.recent[:0]; !p.place(&s.forest[i].branch) {
			return nil
		}
	}
	if !p.complete() {
		return nil
	}
	return p.draft
}

func (d *draft) rankQueue() (ranks heap.Heap) {
	for rank, time := range d.times {
		ranks.PushOrdered(time, int32(rank))
	}
	return ranks
}

// An offer is what placing a branch in some batch would lead to.
type offer struct {
	batch    int
	late     int64 // how far the rank would be past the deadline
	added    int64 // the time, if batches grow to the size of the present tree's range anyway
	rankTime int64
	fullness int64 // the batch's tokens, negated if they exceed the range of the present tree
	outgrows bool  // whether the batch would move into a slower range than the tree's
}

// precedes compares how much two offers delay the step. All ranks wait for one that is late, whereas
// they can share any added work. Among equal offers it prefers the quickest rank, and then that
// rank's fullest batch.
func (a *offer) precedes(b *offer, ranks int64) bool {
	return b.batch == none || cmp.Or(
		cmp.Compare(a.late+a.added/ranks, b.late+b.added/ranks),
		cmp.Compare(a.added, b.added),
		cmp.Compare(a.rankTime, b.rankTime),
		cmp.Compare(b.fullness, a.fullness),
	) < 0
}

func (p *placer) place(b *branch) bool {
	const remembered = 4
	best, isItem := offer{batch: none}, b.branches == nil
	if isItem || p.price(b.bulk).tokens <= int64(p.clock.sizes[p.size].Tokens) {
		for p.ranks.Key() != p.times[p.ranks.Value()] {
			p.ranks.Pop()
		}
		p.considerRank(&best, b, p.ranks.Value())
		for _, batch := range p.recent {
			p.consider(&best, b, batch)
		}
	}
	if isItem && (best.batch == none || best.outgrows && p.work < p.limit) {
		for rank := range p.Ranks {
			p.considerRank(&best, b, rank)
		}
	}
	if !isItem && (best.batch == none || best.late > 0 || best.outgrows) {
		for i := range b.branches {
			if !p.place(&b.branches[i]) {
				return false
			}
		}
		return true
	}
	if best.batch == none {
		return false
	}
	p.put(best.batch, &b.part, b.items)
	p.ranks.PushOrdered(p.times[p.rankOf(best.batch)], int32(p.rankOf(best.batch)))
	if !slices.Contains(p.recent, best.batch) {
		p.recent = append(p.recent[max(len(p.recent)+1-remembered, 0):], best.batch)
	}
	return true
}

// considerRank begins at the first empty batch, since the later ones are empty too, and goes back
// from there, since the earlier ones are likelier to be full.
func (p *placer) considerRank(best *offer, b *branch, rank int) {
	first := rank * p.accum
	used := sort.Search(p.accum-1, func(i int) bool { return len(p.batches[first+i].rows) == 0 })
	for batch := first + used; batch >= first; batch-- {
		p.consider(best, b, batch)
	}
}

func (p *placer) consider(best *offer, b *branch, batch int) {
	to, size := &p.batches[batch], int64(p.clock.sizes[p.size].Tokens)
	if best.batch != none && best.late == 0 && !best.outgrows && to.tokens > 0 && to.tokens <= size && to.tokens+b.own > size {
		return // The batch would outgrow the range for no need.
	}
	together := p.joined(&to.part, &b.part)
	grown := p.price(together)
	if grown.time == never {
		return
	}
	o := offer{batch: batch, added: grown.time - to.time, rankTime: p.times[p.rankOf(batch)], fullness: grown.tokens}
	if grown.tokens > size {
		o.fullness = -grown.tokens
	}
	o.late = max(o.rankTime+o.added-p.deadline, 0)
	if p.size > 0 {
		o.added = p.priceFrom(together, p.size).time - p.priceFrom(to.bulk, p.size).time
	}
	o.outgrows = len(to.rows) > 0 && p.clock.rangeOf(grown.tokens) > max(p.size, p.clock.rangeOf(to.tokens))
	if o.precedes(best, int64(p.Ranks)) {
		*best = o
	}
}
