package offload

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func drawArc(t *rapid.T, steps int) (a arc, covered []int) {
	a = arc{rapid.IntRange(-steps, steps).Draw(t, "start"), rapid.IntRange(1, steps).Draw(t, "length")}
	for i := range a.length {
		covered = append(covered, (a.start+i+steps)%steps)
	}
	return a, covered
}

func TestProfileAgreesWithASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Int64Range(-9, 9), 1, 20).Draw(t, "values")
		p := newProfile(values)
		for range 20 {
			a, covered := drawArc(t, len(values))
			amount, want := rapid.Int64Range(-9, 9).Draw(t, "amount"), values[covered[0]]
			for _, step := range covered {
				want = min(want, values[step])
				values[step] += amount
			}
			got := p.min(a)
			if p.add(a, amount); got != want || p.least() != slices.Min(values) {
				t.Fatalf("minima %d and %d, want %d and %d", got, p.least(), want, slices.Min(values))
			}
		}
	})
}

func TestArenaFindsTheLowestHole(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		taken := make([][200]bool, rapid.IntRange(1, 12).Draw(t, "steps"))
		arena := newArena(len(taken))
		for range 20 {
			a, covered := drawArc(t, len(taken))
			size, want := rapid.Int64Range(1, 9).Draw(t, "size"), int64(0)
			for slices.ContainsFunc(covered, func(step int) bool { return slices.Contains(taken[step][want:want+size], true) }) {
				want++
			}
			if got := arena.lowest(a, size); got != want {
				t.Fatalf("got offset %d, want %d", got, want)
			}
			arena.take(a, extent{want, want + size})
			for _, step := range covered {
				copy(taken[step][want:], slices.Repeat([]bool{true}, int(size)))
			}
		}
	})
}
