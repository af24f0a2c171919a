package reshard

import (
	"cmp"
	"slices"
)

// chain fills the routes' buckets, and sends each from one holder through all the receivers
// that lack it. The transfers of a bucket are consecutive, and have no steps yet.
func chain(kinds []kind, routes []*route, bucketSize int64, ranks int) *Plan {
	type trip struct {
		bucket, from int
		through      []int
	}
	var trips []trip
	var hops int
	plan, sent := &Plan{}, make([]int64, ranks)
	bySent := func(a, b int) int { return cmp.Compare(sent[a], sent[b]) }

	// Routes with the least choice of sender go first, so that the others can even out the load.
	routes = slices.Clone(routes)
	slices.SortStableFunc(routes, func(a, b *route) int { return len(a.holders.ranks) - len(b.holders.ranks) })
	for _, r := range routes {
		lacking := r.lacking()
		for _, bucket := range fill(kinds, r, bucketSize) {
			index := len(plan.Buckets)
			plan.Buckets = append(plan.Buckets, bucket)
			for _, rank := range r.receivers.ranks {
				if r.holders.has(rank) {
					plan.Copies = append(plan.Copies, Copy{index, rank})
				}
			}
			if len(lacking) > 0 {
				from := slices.MinFunc(r.holders.ranks, bySent)
				sent[from] += bucket.Bytes
				trips, hops = append(trips, trip{index, from, lacking}), hops+len(lacking)
			}
		}
	}

	// The last rank of a chain sends nothing on, so that place goes to the one with most to send.
	own := slices.Clone(sent)
	plan.Transfers = slices.Grow(plan.Transfers, hops)
	for _, t := range trips {
		head := 0
		if slices.ContainsFunc(t.through, func(rank int) bool { return own[rank] > 0 }) {
			head = slices.Index(t.through, slices.MaxFunc(t.through, bySent)) + 1
		}
		from := t.from
		for hop := range t.through {
			to := t.through[(head+hop)%len(t.through)]
			plan.Transfers = append(plan.Transfers, Transfer{Bucket: t.bucket, From: from, To: to, Relay: hop > 0})
			if hop > 0 {
				sent[from] += plan.Buckets[t.bucket].Bytes
			}
			from = to
		}
	}
	return plan
}

// lacking returns the receivers that are not holders.
func (r *route) lacking() []int {
	return slices.DeleteFunc(slices.Clone(r.receivers.ranks), r.holders.has)
}
