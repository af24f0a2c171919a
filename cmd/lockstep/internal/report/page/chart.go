package page

import (
	"fmt"
	"math"
	"strings"
)

// plotWidth is the width of a plot in its own units. It stretches to fit the window, so all text
// stays outside the SVG. A unit of height is a pixel.
const plotWidth = 960

// A Chart is a drawing that is ready for the page. [Timeline], [Columns] and [Map] make them.
type Chart struct {
	Title, Caption string
	Legend         []Key

	Height         int
	XLabel, YLabel string
	XTicks, YTicks []tick
	Rule           *tick // a level across the plot
	Rows           []rowLabel
	Shapes         []shape
}

// A Key says what an ink means in one chart.
type Key struct {
	Ink   Ink
	Label string
}

type shape struct {
	Class      string
	Path, Note string
}

type tick struct{ Percent, Text string }

// An Axis runs from zero to Max.
type Axis struct {
	Label string
	Max   float64
	Unit  float64 // how much of the data a tick counts as 1; if zero, ticks are whole numbers
}

// ticks returns about so many round numbers.
func (a Axis) ticks(about float64) (ticks []tick) {
	unit, least := a.Unit, 1e-9
	if unit == 0 {
		unit, least = 1, 1
	}
	rough := max(a.Max/unit/about, least)
	step := math.Pow(10, math.Floor(math.Log10(rough)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if step*factor >= rough {
			step *= factor
			break
		}
	}
	for i := 0.0; i*step*unit <= a.Max; i++ {
		ticks = append(ticks, tick{percent(i*step*unit, a.Max), compact(i * step)})
	}
	return ticks
}

// compact writes 2500000 as 2.5M.
func compact(x float64) string {
	suffix := ""
	for _, next := range "kMGTPE" {
		if x < 1000 {
			break
		}
		x, suffix = x/1000, string(next)
	}
	return decimal(x, 3) + suffix
}

func (a Axis) scale(value, length float64) float64 { return length * ratio(value, a.Max) }

// rectangle returns a path that is never too thin to see.
func rectangle(left, right, top, bottom float64) string {
	width := decimal(max(right-left, 0.3), 1)
	return fmt.Sprintf("M%s %sh%sv%sh-%[3]sz", decimal(left, 1), decimal(top, 1), width, decimal(max(bottom-top, 0.3), 1))
}

// skyline returns the path of columns of these heights that stand on a base and fill the width.
func skyline(heights []float64, base float64) string {
	var path strings.Builder
	floor := decimal(base, 1)
	path.WriteString("M0 " + floor)
	level := floor
	for i, height := range heights {
		if next := decimal(base-height, 1); next != level {
			level = next
			fmt.Fprintf(&path, "H%sV%s", decimal(plotWidth*float64(i)/float64(len(heights)), 1), level)
		}
	}
	fmt.Fprintf(&path, "H%dV%sz", plotWidth, floor)
	return path.String()
}

// stack draws layers of columns on top of each other, the first lowest. Each layer covers the
// foot of a taller skyline behind it.
func stack(keys []Key, layers [][]float64, base, scale float64) []shape {
	shapes, heights := make([]shape, len(layers)), make([]float64, len(layers[0]))
	for i, layer := range layers {
		for column, value := range layer {
			heights[column] += value * scale
		}
		shapes[len(layers)-1-i] = shape{Class: string(keys[i].Ink), Path: skyline(heights, base)}
	}
	return shapes
}
