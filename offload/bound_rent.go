package offload

import (
	"math"
	"slices"
)

// The search for rents was tuned on the traces of fine-tuning in the tests.
const (
	rentWork      = 1 << 24 // the gaps and steps that it looks at, at most
	maxRentRounds = 2000
	smoothing     = 0.02 // the weight of the latest excess in the direction
	firstStride   = 0.1
	maxStride     = 2
	strideGrowth  = 1.1  // after a round that raised the bound
	strideDecay   = 0.66 // after every so many rounds in a row that did not
	patience      = 20
)

// rentBound returns bytes that every plan moves, counting loads and stores together. That matters
// where the fewest loads and the fewest stores call for different tensors to stay.
//
// It is a Lagrangian relaxation. In place of the budget, each step charges a rent for every byte
// that is kept, and refunds the rent of its whole room. A plan within the budget loses nothing by
// that, and each version can now find its least cost alone. So any rents give a bound.
//
// The search raises the rents where more is kept than fits, by the volume algorithm of Barahona
// and Anbil. Each product that is added to something is converted to float64 first, which stops
// the compiler from fusing the two operations and makes the result the same on every machine.
func (p *problem) rentBound() int64 {
	r := p.newRental()
	target := float64(p.keepNone().keep(p.byLength()).moved()) // no bound can be higher
	rents, trial := make([]float64, p.steps()), make([]float64, p.steps())
	bound := r.leastCost(rents)
	direction := slices.Clone(r.excess[:p.steps()])
	stride, failures := firstStride, 0
	for range min(maxRentRounds, rentWork/(len(r.live)+p.steps())) {
		var norm float64
		for step, d := range direction {
			if d > 0 || rents[step] > 0 {
				norm += float64(d * d)
			}
		}
		if norm < 1 || bound >= target {
			break
		}
		scale := stride * (target - bound) / norm
		for step, d := range direction {
			trial[step] = max(0, rents[step]+float64(scale*d))
		}
		cost := r.leastCost(trial)
		for step, d := range direction {
			direction[step] += float64(smoothing * (r.excess[step] - d))
		}
		if cost > bound {
			bound, rents, trial = cost, trial, rents
			stride, failures = min(stride*strideGrowth, maxStride), 0
		} else if failures++; failures%patience == 0 {
			stride *= strideDecay
		}
	}
	return int64(math.Ceil(max(bound, 0)))
}

// A rental works out what each version does at given rents. A rent is in transfers for each byte.
type rental struct {
	*problem
	live      []int
	before    []float64 // by step of two iterations, the rents of all earlier steps
	surcharge []float64 // by version, how much more its gaps cost in rent than in loads
	excess    []float64 // by step, the bytes kept beyond the room; the second iteration is scratch
}

func (p *problem) newRental() *rental {
	return &rental{
		problem: p, live: p.liveGaps(), surcharge: make([]float64, p.versions),
		before: make([]float64, 2*p.steps()+1), excess: make([]float64, 2*p.steps()+1),
	}
}

func (r *rental) rent(g *gap) float64 { return r.before[g.to] - r.before[g.from+1] }

// leastCost returns the bound that some rents give, and leaves their excess in r. A gap is kept if
// its rent is less than a load, or if the surcharge of its version is less than a store.
func (r *rental) leastCost(rents []float64) (cost float64) {
	steps := r.steps()
	for i := range 2 * steps {
		r.before[i+1] = r.before[i] + rents[i%steps]
	}
	clear(r.surcharge)
	for _, i := range r.live {
		if g := &r.gaps[i]; g.version != unwritten {
			r.surcharge[g.version] += max(0, r.rent(g)-1)
		}
	}

	clear(r.excess)
	bytes := float64(r.Budget)
	for _, i := range r.live {
		g, size := &r.gaps[i], float64(r.size(i))
		transfers, kept := r.rent(g), true
		switch {
		case transfers <= 1:
		case g.version == unwritten:
			transfers, kept = 1, false
		case r.surcharge[g.version] > 1: // the dropped gaps of the version share its store
			transfers, kept = 1+(transfers-1)/r.surcharge[g.version], false
		}
		cost, bytes = cost+float64(size*transfers), bytes+size
		if kept {
			r.excess[g.from+1] += size
			r.excess[g.to] -= size
		}
	}
	for i := range 2 * steps {
		r.excess[i+1] += r.excess[i]
	}
	for step, room := range r.room {
		r.excess[step] += r.excess[step+steps] - float64(room)
		cost -= float64(rents[step] * float64(room))
	}

	// No sum above exceeds bytes·before, and each term adds a few roundings to its sum.
	const roundings = 0x1p-50
	return cost - float64(roundings*float64(steps+len(r.live))*bytes*r.before[2*steps])
}
