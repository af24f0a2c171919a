package collective

import "github.com/lockstep/lockstep/internal/defaults"

// A budget counts down the steps that a stage may still take. A step is one pass of an inner
// loop, a few nanoseconds. A clock in its place would make plans differ between machines.
type budget int64

// stepsToSort is the price of one item's way through a sort, a heap or a binary search.
const stepsToSort = 16

// allowance scales a stage's steps at the default effort to the given one.
func allowance(steps budget, effort int) budget {
	for ; effort > defaults.Effort; effort-- {
		steps *= 3
	}
	for ; effort < defaults.Effort; effort++ {
		steps /= 3
	}
	return steps
}

func (b *budget) spend(steps int) { *b -= budget(steps) }

func (b *budget) left() bool { return *b > 0 }
