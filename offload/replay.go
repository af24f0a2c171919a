package offload

import (
	"slices"

	"github.com/lockstep/lockstep/chunk"
)

// A replay runs the loop on a cache that evicts what a scheduler tells it to.
type replay struct {
	*problem
	scheduler chunk.Scheduler
	divisible bool    // evict only as many bytes of a chunk as are needed
	begin     [][]int // by step, the gaps that are idle from the next step on
	end       [][]int // by step, the gaps that are no longer idle

	held   []int64 // by chunk, its bytes in the cache while it is idle
	total  int64   // of held
	kept   []int64 // by gap, the bytes that lasted through it in the latest iteration
	loaded int64   // in all iterations
}

func (p *problem) newReplay(policy Policy) *replay {
	r := &replay{
		problem: p, scheduler: new(chunk.FIFOScheduler),
		begin: make([][]int, p.steps()), end: make([][]int, p.steps()),
		held: make([]int64, len(p.chunks)), kept: make([]int64, len(p.gaps)),
	}
	trace := make([][]chunk.ID, p.steps())
	for _, i := range p.liveGaps() {
		g := p.gaps[i]
		end := (g.to - g.lead) % p.steps()
		r.begin[g.from], r.end[end] = append(r.begin[g.from], i), append(r.end[end], i)
		trace[end] = append(trace[end], chunk.ID(g.chunk))
	}
	if policy == PolicyBelady {
		r.scheduler = chunk.NewLoopScheduler(trace)
	}
	return r
}

func (r *replay) iterate() {
	for step, room := range r.room {
		_ = r.scheduler.Step() // a loop has no end
		for _, gap := range r.end[step] {
			c := r.gaps[gap].chunk
			r.kept[gap] = r.held[c]
			r.loaded += r.size(gap) - r.held[c]
			r.hold(c, 0)
		}
		for r.total > room {
			victim, _ := r.scheduler.Top()
			var rest int64
			if r.divisible {
				rest = max(0, r.held[victim]-(r.total-room))
			}
			r.hold(int(victim), rest)
		}
		for _, gap := range r.begin[step] {
			r.hold(r.gaps[gap].chunk, r.size(gap))
		}
	}
}

func (r *replay) hold(c int, bytes int64) {
	r.total += bytes - r.held[c]
	if r.held[c] = bytes; bytes > 0 {
		r.scheduler.Add(chunk.ID(c))
	} else {
		r.scheduler.Remove(chunk.ID(c))
	}
}

// follow keeps the gaps that a policy keeps once the cache is warm. Its iterations need not
// be alike, so where one wraps around to its own start a few of them may not fit.
func (p *problem) follow(policy Policy) *choice {
	const iterations = 3
	r := p.newReplay(policy)
	for range iterations {
		r.iterate()
	}
	return p.keepNone().keep(slices.DeleteFunc(p.liveGaps(), func(gap int) bool { return r.kept[gap] < p.size(gap) }))
}
