package chunk

import (
	"container/heap"
	"container/list"
	"errors"
	"math"
	"slices"
)

// An ID names a chunk. In a [Cache] it is the chunk's index.
type ID int

// A Scheduler holds the chunks that may be evicted, and says which should go first.
// It is not safe for concurrent use.
type Scheduler interface {
	// Reset empties the scheduler and goes back to before the first step.
	Reset()
	// Step begins the next step. The first is step 0.
	Step() error
	// Add makes a chunk evictable. Adding one that is present changes nothing.
	Add(ID)
	// Remove takes a chunk out. Removing one that is absent changes nothing.
	Remove(ID)
	// Top returns the chunk to evict, and leaves it in. It reports false if there is none.
	Top() (ID, bool)
	// Clear empties the scheduler and stays at the current step.
	Clear()
}

// ErrPastEnd is the error for a step beyond the last one of a [PrefetchScheduler].
var ErrPastEnd = errors.New("chunk: step past the end of the trace")

// A FIFOScheduler evicts the chunk that was added longest ago. Adding, removing and
// finding the top take constant time. The zero value is ready to use.
type FIFOScheduler struct {
	queue   list.List
	present map[ID]*list.Element
}

// Reset implements [Scheduler].
func (s *FIFOScheduler) Reset() { s.Clear() }

// Step implements [Scheduler]. It never fails.
func (s *FIFOScheduler) Step() error { return nil }

// Add implements [Scheduler].
func (s *FIFOScheduler) Add(id ID) {
	if s.present == nil {
		s.present = map[ID]*list.Element{}
	}
	if s.present[id] == nil {
		s.present[id] = s.queue.PushBack(id)
	}
}

// Remove implements [Scheduler].
func (s *FIFOScheduler) Remove(id ID) {
	if element := s.present[id]; element != nil {
		s.queue.Remove(element)
		delete(s.present, id)
	}
}

// Top implements [Scheduler].
func (s *FIFOScheduler) Top() (ID, bool) {
	if s.queue.Len() == 0 {
		return 0, false
	}
	return s.queue.Front().Value.(ID), true
}

// Clear implements [Scheduler].
func (s *FIFOScheduler) Clear() { *s = FIFOScheduler{} }

// A PrefetchScheduler knows the trace, and evicts the chunk whose next use after the current
// step is furthest away (Belady's rule). Never again is furthest of all, and ties go to the
// highest ID. Adding and removing take logarithmic time, as does a step for each chunk in it.
type PrefetchScheduler struct {
	steps   [][]*candidate
	chunks  map[ID]*candidate
	present furthestFirst
	loops   bool
	now     int // counts on through the iterations of a loop
}

type candidate struct {
	id    ID
	uses  []int // steps, ascending
	next  int   // valid while present
	index int   // in the heap, or absent
}

const absent = -1

// NewPrefetchScheduler returns a scheduler for a trace: the chunks that each step uses.
func NewPrefetchScheduler(trace [][]ID) *PrefetchScheduler {
	s := &PrefetchScheduler{steps: make([][]*candidate, len(trace)), chunks: map[ID]*candidate{}, now: -1}
	for step, ids := range trace {
		for _, id := range ids {
			c := s.candidate(id)
			c.uses = append(c.uses, step)
			s.steps[step] = append(s.steps[step], c)
		}
	}
	return s
}

// NewLoopScheduler is like [NewPrefetchScheduler] for a trace that repeats without end,
// so that chunks which the next iteration needs early are kept for it.
func NewLoopScheduler(trace [][]ID) *PrefetchScheduler {
	s := NewPrefetchScheduler(trace)
	s.loops = len(trace) > 0
	return s
}

// Reset implements [Scheduler].
func (s *PrefetchScheduler) Reset() {
	s.Clear()
	s.now = -1
}

// Step implements [Scheduler]. After the last step it returns [ErrPastEnd] and changes nothing.
func (s *PrefetchScheduler) Step() error {
	if !s.loops && s.now+1 == len(s.steps) {
		return ErrPastEnd
	}
	s.now++
	for _, c := range s.steps[s.now%len(s.steps)] {
		if c.index != absent {
			c.next = s.nextUse(c)
			heap.Fix(&s.present, c.index)
		}
	}
	return nil
}

// Add implements [Scheduler].
func (s *PrefetchScheduler) Add(id ID) {
	if c := s.candidate(id); c.index == absent {
		c.next = s.nextUse(c)
		heap.Push(&s.present, c)
	}
}

// Remove implements [Scheduler].
func (s *PrefetchScheduler) Remove(id ID) {
	if c := s.chunks[id]; c != nil && c.index != absent {
		heap.Remove(&s.present, c.index)
	}
}

// Top implements [Scheduler].
func (s *PrefetchScheduler) Top() (ID, bool) {
	if len(s.present) == 0 {
		return 0, false
	}
	return s.present[0].id, true
}

// Clear implements [Scheduler].
func (s *PrefetchScheduler) Clear() {
	for len(s.present) > 0 {
		s.present.Pop()
	}
}

func (s *PrefetchScheduler) candidate(id ID) *candidate {
	c := s.chunks[id]
	if c == nil {
		c = &candidate{id: id, index: absent}
		s.chunks[id] = c
	}
	return c
}

func (s *PrefetchScheduler) nextUse(c *candidate) int {
	start := 0 // of the current iteration
	if s.loops {
		start = s.now / len(s.steps) * len(s.steps)
	}
	switch i, _ := slices.BinarySearch(c.uses, s.now-start+1); {
	case i < len(c.uses):
		return start + c.uses[i]
	case s.loops && i > 0:
		return start + len(s.steps) + c.uses[0]
	}
	return math.MaxInt
}

// furthestFirst implements [heap.Interface].
type furthestFirst []*candidate

func (h furthestFirst) Len() int { return len(h) }

func (h furthestFirst) Less(i, j int) bool {
	return h[i].next > h[j].next || h[i].next == h[j].next && h[i].id > h[j].id
}

func (h furthestFirst) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *furthestFirst) Push(x any) {
	c := x.(*candidate)
	c.index = len(*h)
	*h = append(*h, c)
}

func (h *furthestFirst) Pop() any {
	last := len(*h) - 1
	c := (*h)[last]
	*h, c.index = (*h)[:last], absent
	return c
}
