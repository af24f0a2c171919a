package offload

import (
	"cmp"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

// Limits that keep bytes and modelled time within 64 bits, and the work near-linear.
const (
	maxReadBytes = 1 << 50 // over all steps
	maxAlign     = 1 << 30
	maxPrefetch  = 1024
	maxBandwidth = 10e12
	maxCompute   = time.Hour
)

// In bytes a second.
const (
	defaultBandwidth   = 2e9
	defaultComputeRate = 10e9
)

// A Policy chooses what stays resident.
type Policy string

// The policies.
const (
	PolicyBest   Policy = "best"   // never moves more than the others, or than static pinning
	PolicyBelady Policy = "belady" // evict what is read again last
	PolicyFIFO   Policy = "fifo"   // evict what became evictable first
)

// AutoPrefetch as [Options.Prefetch] chooses the lead with the least modelled time.
const AutoPrefetch = -1

// Options describe the memory and the machine. Only Budget is required.
type Options struct {
	Budget int64  // the size of the arena in bytes
	Align  int64  // each tensor takes up its size rounded up to a multiple of this; default 1
	Policy Policy // default PolicyBest

	// Prefetch is the number of steps by which a load leads its read, where the arena has
	// room for that. Zero loads on demand, which moves the fewest bytes and overlaps nothing.
	Prefetch int

	// The model of time has one thread for loads and stores, and steps that take time in
	// proportion to the trace's Work.
	Bandwidth int64         // bytes loaded or stored in a second; default 2 GB
	Compute   time.Duration // of an iteration that never waits; by default steps get through 10 GB a second
}

// Validate reports options that no trace could be planned with.
func (o Options) Validate() error {
	switch o = o.withDefaults(); {
	case o.Budget < 1:
		return hint.Errorf("{Budget} must be at least 1 byte, not %d", o.Budget)
	case o.Align < 1 || o.Align > maxAlign:
		return hint.Errorf("{Align} must be from 1 byte to 1GiB, not %d", o.Align)
	case o.Policy != PolicyBest && o.Policy != PolicyBelady && o.Policy != PolicyFIFO:
		return hint.Errorf("{Policy} must be best, belady or fifo, not %q", o.Policy)
	case o.Prefetch < AutoPrefetch || o.Prefetch > maxPrefetch:
		return hint.Errorf("{Prefetch} must be auto or from 0 to %d, not %d", maxPrefetch, o.Prefetch)
	case o.Bandwidth < 1 || o.Bandwidth > maxBandwidth:
		return hint.Errorf("{Bandwidth} must be from 1 byte to 10TB a second, not %d", o.Bandwidth)
	case o.Compute < 0 || o.Compute > maxCompute:
		return hint.Errorf("{Compute} must be from 0 to 1h, not %v", o.Compute)
	}
	return nil
}

func (o Options) withDefaults() Options {
	o.Align = cmp.Or(o.Align, 1)
	o.Policy = cmp.Or(o.Policy, PolicyBest)
	o.Bandwidth = cmp.Or(o.Bandwidth, defaultBandwidth)
	return o
}
