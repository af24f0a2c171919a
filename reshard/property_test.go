package reshard_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/reshard"
)

// TestMain fixes rapid's seed. Pass -rapid.seed=0 to explore with a random one.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func drawRanks(t *rapid.T, low, high int) []int {
	return rapid.SliceOfN(rapid.IntRange(low, high), 1, 4).Draw(t, "ranks")
}

func drawBox(t *rapid.T, shape []int64) (b reshard.Box) {
	for _, n := range shape {
		start := rapid.Int64Range(0, n).Draw(t, "start")
		b.Start, b.Size = append(b.Start, start), append(b.Size, n-start-rapid.Int64Range(0, n-start).Draw(t, "short"))
	}
	return b
}

// drawTiling cuts a box at random, some times over.
func drawTiling(t *rapid.T, b reshard.Box, depth int) []reshard.Box {
	if len(b.Size) == 0 || depth == 0 {
		return []reshard.Box{b}
	}
	d := rapid.IntRange(0, len(b.Size)-1).Draw(t, "dimension")
	low, high := box(slices.Clone(b.Start), slices.Clone(b.Size)), box(slices.Clone(b.Start), slices.Clone(b.Size))
	low.Size[d] = rapid.Int64Range(0, b.Size[d]).Draw(t, "cut")
	high.Start[d], high.Size[d] = b.Start[d]+low.Size[d], b.Size[d]-low.Size[d]
	return append(drawTiling(t, low, depth-1), drawTiling(t, high, depth-1)...)
}

// drawJob returns tensors whose shards may be empty or overlap, on ranks that may have both roles.
func drawJob(t *rapid.T) (tensors []reshard.Tensor, opts reshard.Options) {
	firstReceiver := rapid.IntRange(0, 4).Draw(t, "first receiver")
	for i := range rapid.IntRange(1, 4).Draw(t, "tensors") {
		shape := rapid.SliceOfN(rapid.SampledFrom([]int64{7, 4, 9, 1, 2, 0}), 0, 3).Draw(t, "shape")
		tensor := reshard.Tensor{Name: fmt.Sprint(i), Shape: shape, ElementSize: rapid.SampledFrom([]int{2, 1, 4, 16}).Draw(t, "element")}
		whole := box(make([]int64, len(shape)), shape)
		for _, b := range append(drawTiling(t, whole, rapid.IntRange(0, 2).Draw(t, "depth")), drawBox(t, shape)) {
			tensor.From = append(tensor.From, reshard.Shard{Box: b, Ranks: drawRanks(t, 0, 3)})
		}
		for _, b := range append(drawTiling(t, whole, rapid.IntRange(0, 2).Draw(t, "depth"))[1:], drawBox(t, shape)) {
			tensor.To = append(tensor.To, reshard.Shard{Box: b, Ranks: drawRanks(t, firstReceiver, firstReceiver+4)})
		}
		tensors = append(tensors, tensor)
	}
	opts.BucketSize = rapid.SampledFrom([]int64{100, 37, 1000, 16, 0}).Draw(t, "bucket size")
	if rapid.Bool().Draw(t, "slow network") {
		opts.Bandwidth, opts.Latency = 1e6, 100_000
	}
	return tensors, opts
}

func box(start, size []int64) reshard.Box { return reshard.Box{Start: start, Size: size} }

// An element is one element of one tensor on one rank.
type element struct {
	rank, tensor int
	index        [3]int64
}

func elements(rank, tensor int, b reshard.Box) []element {
	all := []element{{rank: rank, tensor: tensor}}
	for d := range b.Size {
		var longer []element
		for _, e := range all {
			for i := range b.Size[d] {
				e.index[d] = b.Start[d] + i
				longer = append(longer, e)
			}
		}
		all = longer
	}
	return all
}

// replay carries a plan out element by element, which shares nothing with Check's geometry.
func replay(tensors []reshard.Tensor, plan *reshard.Plan) error {
	held, needed, written := map[element]int{}, map[element]int{}, map[element]int{}
	note := func(set map[element]int, tensor int, shards []reshard.Shard) {
		for _, s := range shards {
			for _, rank := range s.Ranks {
				for _, e := range elements(rank, tensor, s.Box) {
					set[e] = 1
				}
			}
		}
	}
	for i, t := range tensors {
		note(held, i, t.From)
		note(needed, i, t.To)
	}
	moves := slices.Clone(plan.Transfers)
	for _, c := range plan.Copies {
		moves = append(moves, reshard.Transfer{Bucket: c.Bucket, From: c.Rank, To: c.Rank})
	}
	for _, move := range moves {
		for _, p := range plan.Buckets[move.Bucket].Parts {
			for _, e := range elements(move.From, p.Tensor, p.Box) {
				if move.Relay && written[e] == 0 || !move.Relay && held[e] == 0 {
					return fmt.Errorf("%+v is sent but not there", e)
				}
				e.rank = move.To
				written[e]++
			}
		}
	}
	if !maps.Equal(written, needed) {
		return fmt.Errorf("%d elements are needed once, but the writes are %v", len(needed), written)
	}
	return nil
}

func TestRandomLayoutsArriveExactlyOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tensors, opts := drawJob(t)
		plan, err := reshard.NewPlan(tensors, opts)
		if err != nil {
			t.Fatal(err)
		}
		if err := reshard.Check(tensors, opts, plan); err != nil {
			t.Fatal(err)
		}
		if err := replay(tensors, plan); err != nil {
			t.Fatal(err)
		}
		if again, _ := reshard.NewPlan(tensors, opts); !reflect.DeepEqual(plan, again) {
			t.Fatal("the same input gave another plan")
		}
	})
}

func TestCheckRefusesAnyShiftedPart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tensors, opts := drawJob(t)
		plan, err := reshard.NewPlan(tensors, opts)
		if err != nil {
			t.Fatal(err)
		}
		var starts []*int64
		for _, b := range plan.Buckets {
			for _, p := range b.Parts {
				for d := range p.Start {
					starts = append(starts, &p.Start[d])
				}
			}
		}
		if starts == nil {
			t.Skip()
		}
		*starts[rapid.IntRange(0, len(starts)-1).Draw(t, "which")] += rapid.SampledFrom([]int64{1, -1}).Draw(t, "shift")
		if reshard.Check(tensors, opts, plan) == nil {
			t.Fatal("the plan passed")
		}
	})
}
