package report

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/offload"
)

func TestStaysFollowALoadIntoTheNextIteration(t *testing.T) {
	a, b, pin := offload.Place{Tensor: "a"}, offload.Place{Tensor: "b"}, offload.Place{Tensor: "pin", Offset: 10}
	got := staysOf(&offload.Plan{
		Resident: []offload.Place{a, pin},
		Steps: []offload.Step{
			{},
			{},
			{Evict: []string{"a"}, Load: []offload.Load{{Place: b, Due: 2}}},
			{Evict: []string{"b"}, Load: []offload.Load{{Place: a, Due: 1}}},
		},
	})
	want := []stay{{a, 0, 1, arriving}, {a, 1, 2, loaded}, {b, 2, 3, loaded}, {a, 3, 4, arriving}, {pin, 0, 4, pinned}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
