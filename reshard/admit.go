package reshard

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/hint"
)

// admit refuses tensors that cannot be delivered, or whose plan would be too large. It walks the
// parts without keeping them, so it answers long before the planner could.
//
// A route takes one transfer to each receiver, and one more for each full bucket. That count may
// be too high, since small routes are folded later.
func admit(kinds []kind, bucketSize int64) error {
	var count, firstTransfers, delivered int64
	sets, routes := newSets(), pairs{}
	for _, k := range kinds {
		for box, claims := range parts(k.Tensor) {
			holders, receivers := ends(sets, claims)
			if holders == nil {
				return fmt.Errorf("tensor %q: rank %d must receive %v, but no rank sends it", k.Name, receivers.ranks[0], box)
			}
			if routes.add(holders, receivers) {
				firstTransfers += int64(len(receivers.ranks))
			}
			count, delivered = count+1, delivered+k.bytesOf(box)*int64(len(receivers.ranks))
			switch {
			case count > maxParts:
				return hint.With(fmt.Errorf("the shards cut the tensors into more than the limit of %d parts", maxParts), "use fewer ranks")
			case delivered > maxDelivered:
				return fmt.Errorf("the receivers need more than the limit of %d TiB in all", maxDelivered>>40)
			case firstTransfers > maxTransfers:
				return hint.With(fmt.Errorf("the plan may need more than the limit of %d transfers", maxTransfers), "use fewer ranks")
			}
		}
	}
	if n := firstTransfers + delivered/bucketSize; n > maxTransfers {
		return hint.With(fmt.Errorf("the plan may need %d transfers, and the limit is %d", n, maxTransfers), "raise {BucketSize}")
	}
	return nil
}

// pairs holds pairs of sets as bits, 64 to an entry.
type pairs map[[2]int32]uint64

// add reports whether the pair is new.
func (p pairs) add(a, b *set) bool {
	key, bit := [2]int32{a.number, b.number / 64}, uint64(1)<<(b.number%64)
	before := p[key]
	p[key] = before | bit
	return before&bit == 0
}
