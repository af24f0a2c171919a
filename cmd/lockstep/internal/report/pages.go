package report

import (
	"math"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
)

// Facts returns the summary in the form that a page ends with.
func (s Summary) Facts() []page.Fact {
	facts := make([]page.Fact, len(s))
	for i, line := range s {
		facts[i] = page.Fact(line)
	}
	return facts
}

// A baseline is what another method gives.
type baseline[T int | int64 | float64] struct {
	name  string
	value T
}

// compare puts a plan's result between its lower bound and its baselines.
func compare[T int | int64 | float64](title string, format func(T) string, bound, result T, baselines ...baseline[T]) page.Comparison {
	c := page.Comparison{Title: title}
	add := func(label string, value T, ink page.Ink) {
		c.Bars = append(c.Bars, page.Bar{Label: label, Text: format(value), Value: float64(value), Ink: ink})
	}
	add("Lower bound", bound, page.Neutral)
	add("This plan", result, page.Main)
	for _, b := range baselines {
		add(b.name, b.value, page.Waste)
	}
	return c
}

// axisIn returns an axis in the largest unit that its length reaches. Each unit is base times the
// one before.
func axisIn(length int64, base float64, units ...string) page.Axis {
	power := min(int(math.Log(max(float64(length), 1))/math.Log(base)), len(units)-1)
	return page.Axis{Label: units[power], Max: float64(length), Unit: math.Pow(base, float64(power))}
}
