package random

import "testing"

// Stored loader states depend on these numbers, which are those of Vigna's splitmix64.c.
func TestTheSequenceIsSplitMix64(t *testing.T) {
	rng := Source(1234567)
	for i, want := range []uint64{6457827717110365317, 3203168211198807973, 9817491932198370423} {
		if ahead, next := Source(1234567).At(i), rng.Next(); ahead != want || next != want {
			t.Errorf("number %d is %d by At and %d by Next, want %d", i, ahead, next, want)
		}
	}
}
