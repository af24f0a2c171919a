package reshard

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/lockstep/lockstep/internal/defaults"
	"github.com/lockstep/lockstep/internal/hint"
)

// Options give the memory limit and the model of the network. A zero selects the default:
// buckets of 64 MiB, 25 GB a second, and 50 µs.
type Options struct {
	// BucketSize is the most bytes in a bucket. A rank has one bucket coming and one going, so
	// it needs at most twice as much staging memory. Smaller buckets are used if they are faster.
	BucketSize int64

	Bandwidth int64         // bytes a second that a rank can send, and receive at the same time
	Latency   time.Duration // that each transfer takes on top
}

// Validate reports options that no tensors could be planned with.
func (o Options) Validate() error {
	switch o = o.withDefaults(); {
	case o.BucketSize < 16:
		return hint.Errorf("{BucketSize} must be at least 16 bytes, not %d", o.BucketSize)
	case o.Bandwidth < 1e6 || o.Bandwidth > 1e15:
		return hint.Errorf("{Bandwidth} must be from 1 MB to 1,000 TB a second, not %d bytes", o.Bandwidth)
	case o.Latency < 0 || o.Latency > time.Second:
		return hint.Errorf("{Latency} must be from 1ns to 1s, not %v", o.Latency)
	}
	return nil
}

func (o Options) withDefaults() Options {
	return Options{cmp.Or(o.BucketSize, defaults.BucketSize), cmp.Or(o.Bandwidth, defaults.Bandwidth), cmp.Or(o.Latency, defaults.Latency)}
}

// duration models the nanoseconds of one transfer. Rounding up keeps a sum above the bound.
func (o Options) duration(bytes int64) int64 {
	if bytes == 0 {
		return 0
	}
	high, low := bits.Mul64(uint64(bytes), uint64(time.Second))
	nanos, rest := bits.Div64(high, low, uint64(o.Bandwidth))
	return o.Latency.Nanoseconds() + int64(nanos+min(rest, 1))
}

// A Plan says which bytes go where, and when.
type Plan struct {
	Buckets   []Bucket
	Copies    []Copy     // which ranks may make at any time
	Transfers []Transfer // by step, and then by sender
	Summary   Summary
}

// A StackedPlan moves each stack of like tensors as one tensor with a new first dimension, which
// counts through the stack. The Tensor of each of its parts is an index in Stacks.
type StackedPlan struct {
	Plan
	Stacks [][]int // indices in the list that was planned
}

// Unstack returns what a part stands for: the same box of each of some tensors, which are packed
// in this order. The results share memory with the plan.
func (p *StackedPlan) Unstack(part Part) (tensors []int, box Box) {
	return p.Stacks[part.Tensor][part.Start[0]:][:part.Size[0]], Box{part.Start[1:], part.Size[1:]}
}

// A Bucket is parts that travel together. Those with larger elements come first, so that all
// are aligned when they are packed with no gaps.
type Bucket struct {
	Bytes int64  `json:"bytes"`
	Parts []Part `json:"parts"`
}

// A Part is a box of one tensor. It lies wholly inside or wholly outside each of its shards.
type Part struct {
	Tensor int `json:"tensor"` // an index in the list that was planned
	Box
}

// A Copy gives a receiver a bucket that it holds itself.
type Copy struct {
	Bucket int `json:"bucket"` // an index in [Plan.Buckets]
	Rank   int `json:"rank"`
}

// A Transfer takes a bucket from one rank to another.
type Transfer struct {
	Step   int  `json:"step"`
	Bucket int  `json:"bucket"` // an index in [Plan.Buckets]
	From   int  `json:"from"`
	To     int  `json:"to"`
	Relay  bool `json:"relay"` // From sends what it received in an earlier step

	// Start and End are modelled, in nanoseconds.
	Start int64 `json:"start_ns"`
	End   int64 `json:"end_ns"`
}

// A Summary says how good a plan is. Times are modelled from [Options], in nanoseconds.
type Summary struct {
	Tensors   int   `json:"tensors"`
	Bytes     int64 `json:"bytes"` // that anyone receives, each counted once
	Senders   int   `json:"senders"`
	Receivers int   `json:"receivers"`

	Transfers     int   `json:"transfers"`
	Steps         int   `json:"steps"`
	LargestBucket int64 `json:"largest_bucket"`

	// The bytes through a rank are those that it sends or those that it receives, whichever
	// are more. A full broadcast takes Bytes through every receiver.
	BusiestRank     int   `json:"busiest_rank"`
	BusiestBytes    int64 `json:"busiest_bytes"`
	MinBusiestBytes int64 `json:"min_busiest_bytes"` // no plan has fewer

	Makespan   int64 `json:"makespan_ns"`
	LowerBound int64 `json:"lower_bound_ns"` // no plan ends sooner
	Broadcast  int64 `json:"broadcast_ns"`   // a perfectly pipelined broadcast of Bytes
}
