package page

import "fmt"

// Columns is a chart of stacked values, one column for each step or bin.
type Columns struct {
	Title, Caption string
	X, Y           Axis // Y.Max is raised to fit the values
	Legend         []Key
	Values         [][]float64 // for each key, as many as there are columns

	Limit     float64 // drawn as a line, unless zero
	LimitText string

	// Note describes a column when the pointer rests on it.
	Note func(column int) string
}

// Chart draws the columns, averaging neighbours if there are too many.
func (c Columns) Chart() Chart {
	const height = 190
	count, layers := len(c.Values[0]), make([][]float64, len(c.Values))
	for i, values := range c.Values {
		layers[i] = average(values, min(count, maxColumns))
	}
	c.Y.Max = max(c.Y.Max, c.Limit)
	for column := range layers[0] {
		var total float64
		for _, layer := range layers {
			total += layer[column]
		}
		c.Y.Max = max(c.Y.Max, total)
	}
	c.Y.Max *= 1.1

	chart := plot(c.Title, c.Caption, c.Legend, c.X, c.Y, height)
	chart.Shapes = stack(c.Legend, layers, height, c.Y.scale(1, height))
	if c.Limit > 0 {
		chart.Rule = &tick{percent(c.Limit, c.Y.Max), c.LimitText}
	}
	if count > maxColumns {
		chart.Caption += fmt.Sprintf(" Each column is the mean of about %.0f.", float64(count)/maxColumns)
		return chart
	}
	for column, width := 0, plotWidth/float64(count); column < count; column++ {
		left := width * float64(column)
		chart.Shapes = append(chart.Shapes, shape{"probe", rectangle(left, left+width, 0, height), c.Note(column)})
	}
	return chart
}

func plot(title, caption string, legend []Key, x, y Axis, height int) Chart {
	return Chart{
		Title: title, Caption: caption, Legend: legend, Height: height,
		XLabel: x.Label, XTicks: x.ticks(9), YLabel: y.Label, YTicks: y.ticks(6),
	}
}

// average shrinks values to so many columns.
func average(values []float64, columns int) []float64 {
	means := make([]float64, columns)
	width := float64(columns) / float64(len(values))
	for i, value := range values {
		spread(means, float64(i)*width, float64(i+1)*width, value)
	}
	return means
}

// spread adds a value to the columns from left to right, and a share of it to those partly covered.
func spread(columns []float64, left, right, value float64) {
	for i := int(left); i < len(columns) && float64(i) < right; i++ {
		columns[i] += value * (min(right, float64(i+1)) - max(left, float64(i)))
	}
}
