package offload

import "slices"

// An arc is a run of steps on the circle. It may pass the last step, but not its own start.
type arc struct{ start, length int }

// A gap follows each read of a chunk.
type gap struct {
	chunk    int
	from, to int // the two reads; to is beyond the last step if it is in the next iteration
	lead     int // of the load, if the chunk is not kept

	dead    bool // the second read overwrites the chunk
	version int  // of the chunk during the gap, numbered across all chunks
	age     int  // the reads of that version before the gap, not counting the write
}

// unwritten is the version of a chunk that no step writes.
const unwritten = -1

// idle returns the steps in which the chunk takes room only if it is kept.
func (g gap) idle() arc { return arc{g.from + 1, g.to - g.lead - g.from - 1} }

// A problem is the choice of gaps to keep, for one prefetch.
type problem struct {
	*model
	chunks   []group
	prefetch int
	gaps     []gap   // by chunk, then by time
	first    []int   // by chunk, its first gap
	room     []int64 // by step, for kept gaps
	versions int
}

// newProblem sets room aside for the leads. It lengthens all of them a step at a time, so that
// where room is short the loads that are due soonest have it.
func newProblem(m *model, chunks []group, prefetch int) *problem {
	p := &problem{model: m, chunks: chunks, prefetch: prefetch, room: m.room(chunks)}
	for i, c := range chunks {
		p.first = append(p.first, len(p.gaps))
		for k, from := range c.reads {
			to := c.reads[0] + m.steps()
			if k+1 < len(c.reads) {
				to = c.reads[k+1]
			}
			p.gaps = append(p.gaps, gap{chunk: i, from: from, to: to, version: unwritten})
		}
		p.numberVersions(p.gaps[p.first[i]:], c.accesses)
	}
	for lead := range prefetch {
		for i := range p.gaps {
			g := &p.gaps[i]
			if g.lead < lead || g.idle().length == 0 {
				continue
			}
			if room := &p.room[(g.to-lead-1)%m.steps()]; *room >= p.size(i) {
				*room -= p.size(i)
				g.lead++
			}
		}
	}
	return p
}

// numberVersions goes once around the gaps of a chunk, starting from a write.
func (p *problem) numberVersions(gaps []gap, accesses []access) {
	start, age := slices.IndexFunc(accesses, func(a access) bool { return a != readOnly }), 0
	for i := range accesses {
		read := (start + i) % len(gaps)
		if age++; accesses[read] != readOnly {
			p.versions, age = p.versions+1, 0
		}
		g := &gaps[read]
		g.version, g.age, g.dead = p.versions-1, age, accesses[(read+1)%len(gaps)] == overwrite
	}
}

func (p *problem) size(gap int) int64 { return p.chunks[p.gaps[gap].chunk].size }

// after returns the gap of the same chunk that comes n later, or earlier if n is -1.
func (p *problem) after(gap, n int) int {
	c := p.gaps[gap].chunk
	count := len(p.chunks[c].reads)
	return p.first[c] + (gap-p.first[c]+n+count)%count
}

// idleGaps returns the gaps that cost room to keep.
func (p *problem) idleGaps() []int {
	gaps := make([]int, 0, len(p.gaps))
	for i, g := range p.gaps {
		if g.idle().length > 0 {
			gaps = append(gaps, i)
		}
	}
	return gaps
}

// liveGaps returns the idle gaps that save a load if they are kept.
func (p *problem) liveGaps() []int {
	return slices.DeleteFunc(p.idleGaps(), func(gap int) bool { return p.gaps[gap].dead })
}
