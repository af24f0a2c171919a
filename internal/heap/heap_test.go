package heap

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAgreesWithSorting(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	var h Heap
	var want []entry
	for range 5000 {
		switch key, value := rng.Int64N(20), rng.Int32N(1000); {
		case len(want) == 0 || rng.IntN(5) < 2:
			h.PushOrdered(key, value)
			want = append(want, entry{key: key, value: value})
		case rng.IntN(2) == 0:
			want[0].key += key
			h.Raise(want[0].key)
		default:
			if key, value := h.Key(), h.Pop(); key != want[0].key || value != int(want[0].value) {
				t.Fatalf("got %d under %d, want %+v", value, key, want[0])
			}
			want = want[1:]
		}
		slices.SortFunc(want, func(a, b entry) int { return cmp.Or(cmp.Compare(a.key, b.key), cmp.Compare(a.value, b.value)) })
	}
}
