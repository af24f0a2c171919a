package reshard

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Check verifies that a plan writes every element of every receiving shard exactly once, with
// the same element of the same tensor from a holder, and sends no rank anything else. It also
// verifies that the steps cannot deadlock, that the buckets keep to their limit, and that the
// summary gives the busiest rank's bytes and the makespan truly. It does not judge quality.
func Check(tensors []Tensor, opts Options, plan *Plan) error {
	ranks, err := validate(tensors, apart(len(tensors)))
	if err != nil {
		return err
	}
	return check(tensors, ranks, opts, plan)
}

func check(tensors []Tensor, ranks int, opts Options, plan *Plan) error {
	if err := opts.Validate(); err != nil {
		return err
	}
	c := checker{Options: opts.withDefaults(), tensors: tensors, plan: plan, ranks: make([]rankState, ranks)}
	for _, stage := range []func() error{c.buckets, c.copies, c.transfers, c.summary, c.contents} {
		if err := stage(); err != nil {
			return fmt.Errorf("invalid plan: %w", err)
		}
	}
	return nil
}

type checker struct {
	Options
	tensors []Tensor
	plan    *Plan
	ranks   []rankState
}

type rankState struct {
	holds, needs   []shardID // its shards in From and in To, ascending
	reads, writes  []int     // the buckets that it takes from the first, and puts in the second
	sent, received int64
}

func (c *checker) exists(bucket, rank int) bool {
	return bucket >= 0 && bucket < len(c.plan.Buckets) && rank >= 0 && rank < len(c.ranks)
}

func (c *checker) buckets() error {
	for i, b := range c.plan.Buckets {
		bytes, before := int64(0), 16
		for _, p := range b.Parts {
			if p.Tensor < 0 || p.Tensor >= len(c.tensors) || !p.within(c.tensors[p.Tensor].Shape) || p.elements() == 0 {
				return fmt.Errorf("bucket %d has a part that is empty or of no tensor", i)
			}
			size := c.tensors[p.Tensor].ElementSize
			if size > before {
				return fmt.Errorf("bucket %d has larger elements after smaller ones", i)
			}
			bytes, before = bytes+p.elements()*int64(size), size
			if bytes > c.BucketSize {
				return fmt.Errorf("bucket %d is over the limit of %d bytes", i, c.BucketSize)
			}
		}
		if bytes != b.Bytes || bytes == 0 {
			return fmt.Errorf("bucket %d has %d bytes, and claims %d", i, bytes, b.Bytes)
		}
	}
	return nil
}

func (c *checker) copies() error {
	for i, cp := range c.plan.Copies {
		if !c.exists(cp.Bucket, cp.Rank) {
			return fmt.Errorf("copy %d names no bucket or no rank", i)
		}
		r := &c.ranks[cp.Rank]
		r.reads, r.writes = append(r.reads, cp.Bucket), append(r.writes, cp.Bucket)
	}
	return nil
}

// transfers replays the steps. Every relay follows an arrival, so by induction every bucket
// that arrives was first read from a holder, which contents verifies.
func (c *checker) transfers() error {
	type delivery struct{ bucket, rank int }
	arrived := make(map[delivery]int, len(c.plan.Transfers)) // in which step
	// A rank's latest step with its end, and the end of the step before that.
	type clock struct {
		step, lastArrival int
		end, before       int64
	}
	clocks := slices.Repeat([]clock{{step: -1, lastArrival: -1}}, len(c.ranks))
	previous := Transfer{From: -1}
	for i, t := range c.plan.Transfers {
		if !c.exists(t.Bucket, t.From) || !c.exists(t.Bucket, t.To) || t.From == t.To {
			return fmt.Errorf("transfer %d names no bucket, or not two ranks", i)
		}
		if cmp.Or(cmp.Compare(t.Step, previous.Step), t.From-previous.From) <= 0 {
			return fmt.Errorf("transfer %d is out of order, or is the second from rank %d in step %d", i, t.From, t.Step)
		}
		if clocks[t.To].lastArrival == t.Step {
			return fmt.Errorf("transfer %d is the second to rank %d in step %d", i, t.To, t.Step)
		}
		if step, ok := arrived[delivery{t.Bucket, t.From}]; t.Relay && (!ok || step == t.Step) {
			return fmt.Errorf("in transfer %d rank %d relays bucket %d before it has arrived", i, t.From, t.Bucket)
		}
		previous, arrived[delivery{t.Bucket, t.To}], clocks[t.To].lastArrival = t, t.Step, t.Step

		bytes, start := c.plan.Buckets[t.Bucket].Bytes, int64(0)
		for _, k := range []*clock{&clocks[t.From], &clocks[t.To]} {
			if k.step < t.Step {
				k.step, k.before = t.Step, k.end
			}
			start, k.end = max(start, k.before), max(k.end, t.End)
		}
		if t.Start != start || t.End != start+c.duration(bytes) {
			return fmt.Errorf("transfer %d has times that are not the model's", i)
		}

		from, to := &c.ranks[t.From], &c.ranks[t.To]
		from.sent, to.received, to.writes = from.sent+bytes, to.received+bytes, append(to.writes, t.Bucket)
		if !t.Relay {
			from.reads = append(from.reads, t.Bucket)
		}
	}
	return nil
}

func (c *checker) summary() error {
	var busiest, end int64
	for _, r := range c.ranks {
		busiest = max(busiest, r.sent, r.received)
	}
	for _, t := range c.plan.Transfers {
		end = max(end, t.End)
	}
	switch s := c.plan.Summary; {
	case s.Transfers != len(c.plan.Transfers) || s.BusiestBytes != busiest || s.Makespan != end:
		return errors.New("the summary is not that of the transfers")
	case s.MinBusiestBytes > busiest || s.LowerBound > end:
		return errors.New("it beats its own lower bound")
	}
	return nil
}
