package reshard_test

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/reshard"
)

// drawRepeats returns a job in which each tensor comes any number of times, in any order.
func drawRepeats(t *rapid.T) (tensors []reshard.Tensor, opts reshard.Options) {
	kinds, opts := drawJob(t)
	tensors = rapid.SliceOfN(rapid.SampledFrom(kinds), 1, 12).Draw(t, "tensors")
	for i := range tensors {
		tensors[i].Name = fmt.Sprint(i)
	}
	return tensors, opts
}

func repeated(tensor reshard.Tensor, n int) []reshard.Tensor {
	tensors := slices.Repeat([]reshard.Tensor{tensor}, n)
	for i := range tensors {
		tensors[i].Name += fmt.Sprint(i)
	}
	return tensors
}

func unstacked(stacked *reshard.StackedPlan) *reshard.Plan {
	plan := stacked.Plan
	plan.Buckets = nil
	for _, b := range stacked.Buckets {
		bucket := reshard.Bucket{Bytes: b.Bytes}
		for _, part := range b.Parts {
			tensors, box := stacked.Unstack(part)
			for _, tensor := range tensors {
				bucket.Parts = append(bucket.Parts, reshard.Part{Tensor: tensor, Box: box})
			}
		}
		plan.Buckets = append(plan.Buckets, bucket)
	}
	return &plan
}

func checkedStacked(t rapid.TB, opts reshard.Options, tensors []reshard.Tensor) *reshard.StackedPlan {
	t.Helper()
	plan, err := reshard.NewStackedPlan(tensors, opts)
	if err == nil {
		err = reshard.CheckStacked(tensors, opts, plan)
	}
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestRandomStacksArriveExactlyOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tensors, opts := drawRepeats(t)
		plan := checkedStacked(t, opts, tensors)
		if err := reshard.Check(tensors, opts, unstacked(plan)); err != nil {
			t.Fatal(err)
		}
		if err := replay(tensors, unstacked(plan)); err != nil {
			t.Fatal(err)
		}
		for i := range tensors {
			tensors[i].From, tensors[i].To = slices.Clone(tensors[i].From), slices.Clone(tensors[i].To)
		}
		if !reflect.DeepEqual(plan, checkedStacked(t, opts, tensors)) {
			t.Fatal("tensors that share no memory gave another plan")
		}
	})
}

func TestCheckStackedRefusesAnyShiftedOrResizedPart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tensors, opts := drawRepeats(t)
		plan := checkedStacked(t, opts, tensors)
		if len(plan.Buckets) == 0 {
			t.Skip()
		}
		part := rapid.SampledFrom(rapid.SampledFrom(plan.Buckets).Draw(t, "bucket").Parts).Draw(t, "part")
		numbers := rapid.SampledFrom([][]int64{part.Start, part.Size}).Draw(t, "field")
		numbers[rapid.IntRange(0, len(numbers)-1).Draw(t, "dimension")] += rapid.SampledFrom([]int64{1, -1}).Draw(t, "change")
		if reshard.CheckStacked(tensors, opts, plan) == nil {
			t.Fatal("the plan passed")
		}
	})
}

func TestCheckStackedRefusesCorruptStacks(t *testing.T) {
	tensors := repeated(vector("a", 8, shards{span(0, 8, 0)}, shards{span(0, 4, 1)}), 3)
	for want, stacks := range map[string][][]int{
		`"a2" is in no stack`: {{0, 1}},
		"has it again":        {{0, 1, 1}},
		"has no tensor 3":     {{0, 1, 3}},
		"stack 1 is empty":    {{0, 1, 2}, {}},
		"of no tensor":        {{0, 1}, {2}},
	} {
		plan := checkedStacked(t, reshard.Options{}, tensors)
		plan.Stacks = stacks
		if err := reshard.CheckStacked(tensors, reshard.Options{}, plan); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestUnlikeTensorsAreNotStacked(t *testing.T) {
	for name, change := range map[string]func(*reshard.Tensor){
		"element size": func(t *reshard.Tensor) { t.ElementSize++ },
		"shape":        func(t *reshard.Tensor) { t.Shape = []int64{9} },
		"holder":       func(t *reshard.Tensor) { t.From = shards{span(0, 8, 3)} },
		"start":        func(t *reshard.Tensor) { t.To = shards{span(1, 4, 1), t.To[1]} },
		"size":         func(t *reshard.Tensor) { t.To = shards{span(0, 3, 1), t.To[1]} },
		"fewer shards": func(t *reshard.Tensor) { t.To = t.To[:1] },
	} {
		tensors := repeated(vector("a", 8, shards{span(0, 8, 0)}, shards{span(0, 4, 1), span(4, 4, 2)}), 3)
		before := checkedStacked(t, reshard.Options{}, tensors)
		change(&tensors[1])
		if err := reshard.CheckStacked(tensors, reshard.Options{}, before); err == nil || !strings.Contains(err.Error(), "not like") {
			t.Errorf("%s: got %v", name, err)
		}
		if got := checkedStacked(t, reshard.Options{}, tensors).Stacks; !reflect.DeepEqual(got, [][]int{{0, 2}, {1}}) {
			t.Errorf("%s: got the stacks %v", name, got)
		}
	}
}

func TestStacksFillBucketsAsEvenlyAsTheirTensors(t *testing.T) {
	tensors := repeated(vector("a", 300, shards{span(0, 300, 0)}, shards{span(0, 300, 1, 2)}), 7)
	opts := reshard.Options{BucketSize: 1000}
	if got, want := checkedStacked(t, opts, tensors).Summary, checked(t, opts, tensors...).Summary; got != want || got.LargestBucket != 700 {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// crossed returns a matrix that n ranks hold by rows, and n others receive by columns.
func crossed(n, replicas int) reshard.Tensor {
	size := int64(n)
	tensor := reshard.Tensor{Name: "w", Shape: []int64{size, size}, ElementSize: 1}
	for i := range n {
		var receivers []int
		for replica := range replicas {
			receivers = append(receivers, n+replica*n+i)
		}
		tensor.From = append(tensor.From, reshard.Shard{Box: box([]int64{int64(i), 0}, []int64{1, size}), Ranks: []int{i}})
		tensor.To = append(tensor.To, reshard.Shard{Box: box([]int64{0, int64(i)}, []int64{size, 1}), Ranks: receivers})
	}
	return tensor
}

func TestOnlyUnlikeTensorsCountTowardsTheLimitOfParts(t *testing.T) {
	tensors := repeated(crossed(32, 1), 8193)
	if _, err := reshard.NewPlan(tensors, reshard.Options{}); err == nil || !strings.Contains(err.Error(), "limit of 8388608 parts") {
		t.Errorf("got %v", err)
	}
	if plan := checkedStacked(t, reshard.Options{}, tensors); len(plan.Buckets) != 32*32 || len(plan.Buckets[0].Parts) != 1 {
		t.Errorf("got %d buckets, the first with %d parts", len(plan.Buckets), len(plan.Buckets[0].Parts))
	}
}

func TestTooManyPairsOfRanksAreRefused(t *testing.T) {
	_, err := reshard.NewStackedPlan([]reshard.Tensor{crossed(512, 64)}, reshard.Options{})
	if err == nil || !strings.Contains(err.Error(), "limit of 10000000 transfers") {
		t.Errorf("got %v", err)
	}
}
