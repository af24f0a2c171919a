package collective

import (
	"math/bits"
	"slices"
)

// firstFit puts each task of a feasible order into the first wave that has its actors free and
// comes after all that it follows. That is the same as filling one wave after another with
// every task that still fits, but it tries 64 waves at once.
func (p *problem) firstFit(order []int32, work *budget) waves {
	w := waves{of: make([]int32, len(order))}
	calendars := make([]calendar, len(p.names))
	for _, t := range order {
		var earliest int32
		for _, other := range p.after.of(t) {
			earliest = max(earliest, w.of[other]+1)
		}
		for _, a := range p.actors.of(t) {
			earliest = max(earliest, 64*calendars[a].full)
		}
		page, taken := earliest/64, uint64(1)<<(earliest%64)-1
		for _, a := range p.actors.of(t) {
			calendars[a].open(page)
			work.spend(stepsToSort)
		}
		for ; ; page, taken = page+1, 0 {
			for _, a := range p.actors.of(t) {
				taken |= calendars[a].turnTo(page)
			}
			work.spend(len(p.actors.of(t)))
			if ^taken != 0 {
				break
			}
		}
		wave := 64*page + int32(bits.TrailingZeros64(^taken))
		for _, a := range p.actors.of(t) {
			calendars[a].book(wave)
		}
		if int(wave) == len(w.cost) {
			w.cost = append(w.cost, 0)
		}
		w.of[t], w.cost[wave] = wave, max(w.cost[wave], p.cost[t])
	}
	return w
}

// A calendar holds the waves in which an actor is taken, 64 to a page. It has no empty pages,
// so that its size follows the actor's tasks and not the number of waves.
type calendar struct {
	pages []calendarPage // ascending
	full  int32          // how many pages at the start have no free wave
	at    int            // the first page that is not before the one last turned to
}

type calendarPage struct {
	number int32
	taken  uint64
}

func (c *calendar) open(page int32) {
	c.at, _ = slices.BinarySearchFunc(c.pages, page, func(p calendarPage, n int32) int { return int(p.number - n) })
}

// turnTo returns the taken waves of the page that is open, or of the one after it.
func (c *calendar) turnTo(page int32) uint64 {
	if c.at < len(c.pages) && c.pages[c.at].number < page {
		c.at++
	}
	if c.at < len(c.pages) && c.pages[c.at].number == page {
		return c.pages[c.at].taken
	}
	return 0
}

// book takes a wave on the page last turned to.
func (c *calendar) book(wave int32) {
	if c.at == len(c.pages) || c.pages[c.at].number != wave/64 {
		c.pages = slices.Insert(c.pages, c.at, calendarPage{number: wave / 64})
	}
	c.pages[c.at].taken |= 1 << (wave % 64)
	for int(c.full) < len(c.pages) && c.pages[c.full] == (calendarPage{c.full, ^uint64(0)}) {
		c.full++
	}
}
