package reshard_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/reshard"
)

func span(start, size int64, ranks ...int) reshard.Shard {
	return reshard.Shard{Box: box([]int64{start}, []int64{size}), Ranks: ranks}
}

func vector(name string, size int64, from, to []reshard.Shard) reshard.Tensor {
	return reshard.Tensor{Name: name, Shape: []int64{size}, ElementSize: 1, From: from, To: to}
}

type shards = []reshard.Shard

func checked(t *testing.T, opts reshard.Options, tensors ...reshard.Tensor) *reshard.Plan {
	t.Helper()
	plan, err := reshard.NewPlan(tensors, opts)
	if err == nil {
		err = reshard.Check(tensors, opts, plan)
	}
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestBytesSentByEachRank(t *testing.T) {
	for name, c := range map[string]struct {
		tensors []reshard.Tensor
		sent    []int64
	}{
		"replicated senders share the load": {
			[]reshard.Tensor{vector("a", 600, shards{span(0, 600, 0, 1, 2)}, shards{span(0, 600, 3)})},
			[]int64{200, 200, 200, 0},
		},
		"a sender with bytes of its own is spared the shared ones": {
			[]reshard.Tensor{vector("a", 600, shards{span(0, 300, 0, 1), span(300, 300, 0)}, shards{span(0, 600, 2)})},
			[]int64{300, 300, 0},
		},
		"replicas pass slices on": {
			[]reshard.Tensor{vector("a", 600, shards{span(0, 600, 0)}, shards{span(0, 600, 1, 2, 3)})},
			[]int64{600, 600, 600, 0},
		},
		"a rank copies what it holds": {
			[]reshard.Tensor{vector("a", 600, shards{span(0, 200, 0), span(200, 400, 1)}, shards{span(0, 300, 0), span(300, 300, 1)})},
			[]int64{0, 100},
		},
		"a norm rides along to each TP rank": {
			[]reshard.Tensor{
				vector("a", 600, shards{span(0, 600, 0)}, shards{span(0, 300, 1), span(300, 300, 2)}),
				vector("norm", 4, shards{span(0, 4, 0)}, shards{span(0, 4, 1, 2)}),
			},
			[]int64{608, 0, 0},
		},
	} {
		sent, plan := make([]int64, len(c.sent)), checked(t, reshard.Options{BucketSize: 100}, c.tensors...)
		for _, transfer := range plan.Transfers {
			sent[transfer.From] += plan.Buckets[transfer.Bucket].Bytes
		}
		if !slices.Equal(sent, c.sent) {
			t.Errorf("%s: sent %v, want %v", name, sent, c.sent)
		}
	}
}

func TestALongChainGetsSmallBuckets(t *testing.T) {
	var replicas []int
	for rank := range 16 {
		replicas = append(replicas, 1+rank)
	}
	s := checked(t, reshard.Options{}, vector("a", 256<<20, shards{span(0, 256<<20, 0)}, shards{span(0, 256<<20, replicas...)})).Summary
	// Four buckets of the default size would take 19 steps, which is nearly five times the bound.
	if s.Makespan > s.LowerBound*5/3 {
		t.Errorf("got %+v", s)
	}
}

func TestCheckRefusesCorruptPlans(t *testing.T) {
	// Three transfers: 0 to 2 with the first half; then 1 to 2 with the second, as 2 relays the first to 3.
	// Rank 3 holds the second half, and copies it.
	tensors := []reshard.Tensor{
		vector("a", 64, shards{span(0, 32, 0), span(32, 32, 1, 3)}, shards{span(0, 64, 2, 3)}),
		{Name: "wide", Shape: []int64{1}, ElementSize: 4},
	}
	opts := reshard.Options{BucketSize: 40}
	for want, corrupt := range map[string]func(p *reshard.Plan){
		"never gets 32 elements": func(p *reshard.Plan) { p.Copies = nil },
		"gets both":              func(p *reshard.Plan) { p.Copies = append(p.Copies, p.Copies...) },
		"has no shard":           func(p *reshard.Plan) { p.Copies[0].Rank = 1 },
		"does not hold":          func(p *reshard.Plan) { p.Transfers[2].Relay = false },
		"which it does not hold": func(p *reshard.Plan) { p.Buckets[0], p.Buckets[1] = p.Buckets[1], p.Buckets[0] },
		"before it has arrived":  func(p *reshard.Plan) { p.Transfers[2].Bucket = 1 },
		"out of order":           func(p *reshard.Plan) { p.Transfers[2].Step = 0 },
		"the second from rank 1": func(p *reshard.Plan) { p.Transfers[2].From = 1 },
		"the second to rank 2":   func(p *reshard.Plan) { p.Transfers[1].Step = 0 },
		"not two ranks":          func(p *reshard.Plan) { p.Transfers[0].To = 0 },
		"transfer 0 names no":    func(p *reshard.Plan) { p.Transfers[0].Bucket = 2 },
		"copy 0 names no":        func(p *reshard.Plan) { p.Copies[0].Rank = -1 },
		"over the limit":         func(p *reshard.Plan) { p.Buckets[0].Parts[0].Size[0] = 41 },
		"claims 31":              func(p *reshard.Plan) { p.Buckets[0].Bytes-- },
		"of no tensor":           func(p *reshard.Plan) { p.Buckets[1].Parts[0].Start[0]++ },
		"not the model's":        func(p *reshard.Plan) { p.Transfers[1].Start-- },
		"summary is not":         func(p *reshard.Plan) { p.Summary.BusiestBytes-- },
		"its own lower bound":    func(p *reshard.Plan) { p.Summary.LowerBound = p.Summary.Makespan + 1 },
		"larger elements after": func(p *reshard.Plan) {
			p.Buckets[0].Parts = append(p.Buckets[0].Parts, reshard.Part{Tensor: 1, Box: span(0, 1).Box})
		},
	} {
		plan := checked(t, opts, tensors...)
		corrupt(plan)
		if err := reshard.Check(tensors, opts, plan); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestCheckTellsReplicasFromLookalikes(t *testing.T) {
	tensor := vector("a", 8, shards{span(0, 8, 0)}, shards{span(0, 4, 1, 2)})
	plan := checked(t, reshard.Options{}, tensor)
	tensor.To = append(tensor.To, span(4, 4, 2))
	err := reshard.Check([]reshard.Tensor{tensor}, reshard.Options{}, plan)
	if want := `invalid plan: rank 2 never gets 4 elements in [4:8] of "a"`; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}

func TestBadTensorsAreRefused(t *testing.T) {
	all := shards{span(0, 8, 0)}
	for want, tensor := range map[string]reshard.Tensor{
		`"a": rank 1 must receive [3:5], but no rank sends it`: vector("a", 8, shards{span(0, 3, 0), span(5, 3, 0)}, shards{span(0, 8, 1)}),
		`"ok": it is listed twice`:                             vector("ok", 8, all, all),
		"start [4] and size [5] does not fit the shape [8]":    vector("a", 8, all, shards{span(4, 5, 1)}),
		"has no ranks":       vector("a", 8, all, shards{span(0, 8)}),
		"not 65536":          vector("a", 8, all, shards{span(0, 8, 1<<16)}),
		"negative size":      vector("a", -1, nil, nil),
		"limit of 64 TiB":    {Name: "a", Shape: []int64{1 << 40, 0, 1 << 40}, ElementSize: 1},
		"17 dimensions":      {Name: "a", Shape: make([]int64, 17), ElementSize: 1},
		"1 to 16 bytes":      {Name: "a"},
		"transfers, and the": vector("a", 1<<40, shards{span(0, 1<<40, 0)}, shards{span(0, 1<<40, 1)}),
	} {
		_, err := reshard.NewPlan([]reshard.Tensor{vector("ok", 8, all, all), tensor}, reshard.Options{BucketSize: 1000})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
