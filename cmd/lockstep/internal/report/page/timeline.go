package page

import (
	"cmp"
	"iter"
	"slices"
	"strconv"
)

// A Timeline is a chart of what each of some rows does when.
type Timeline struct {
	Title, Caption string
	X              Axis
	Legend         []Key // one for each kind of span
	Rows           []string
	Spans          iter.Seq[Span] // those of one row do not overlap

	// Bottleneck lists the rows to mark, which are never merged with others. There must be few.
	Bottleneck []int

	// Slots, unless zero, divides the axis into equal parts that are each drawn as one cell.
	Slots int

	// Note describes a span when the pointer rests on it.
	Note func(Span) string
}

// A Span is a time in which a row does one thing. It counts as busy unless its ink is [Waste].
type Span struct {
	Row        int
	Kind       int // an index in the legend
	Start, End float64
	ID         int // for Note
}

type rowLabel struct {
	First, Last string // Last is empty unless several rows are merged
	Busy        string // in percent
	Marked      bool
}

// A band is the neighbouring rows that are drawn as one.
type band struct {
	first, rows int
	marked      bool
	layers      [][]float64 // by kind, the share of each cell that it takes
	busy, idle  float64     // idle counts only spans of waste
}

// Chart draws each span if there are few. Otherwise a cell's height shows the share of its
// time that each kind of span takes.
func (t Timeline) Chart() Chart {
	cells := min(cmp.Or(t.Slots, maxCells), maxCells)
	bands, bandOf := t.bands(cells)
	var few []Span
	for s := range t.Spans {
		b := &bands[bandOf[s.Row]]
		spread(b.layers[s.Kind], t.X.scale(s.Start, float64(cells)), t.X.scale(s.End, float64(cells)), 1/float64(b.rows))
		if t.Legend[s.Kind].Ink == Waste {
			b.idle += s.End - s.Start
		} else {
			b.busy += s.End - s.Start
		}
		if len(few) <= MaxBlocks && s.End > s.Start {
			few = append(few, s)
		}
	}

	pitch := min(max(420/max(len(bands), 1), 15), 24)
	chart := Chart{Title: t.Title, Caption: t.Caption, Legend: t.Legend, Height: pitch * len(bands), XLabel: t.X.Label, XTicks: t.X.ticks(9)}
	top := func(band int) float64 { return float64(pitch*band) + 1.5 }
	height, exact := float64(pitch-3), t.Slots == 0 && len(few) <= MaxBlocks && len(bands) == len(t.Rows)
	for i, b := range bands {
		chart.Rows = append(chart.Rows, t.label(b))
		chart.Shapes = append(chart.Shapes, shape{Class: "track", Path: rectangle(0, plotWidth, top(i), top(i)+height)})
		if !exact {
			chart.Shapes = append(chart.Shapes, stack(t.keys(b), b.layers, top(i)+height, height)...)
		}
	}
	if exact {
		for _, s := range few {
			chart.Shapes = append(chart.Shapes, block(t.keys(bands[s.Row])[s.Kind].Ink, t.Note(s),
				t.X.scale(s.Start, plotWidth), t.X.scale(s.End, plotWidth), top(s.Row), top(s.Row)+height))
		}
	} else {
		chart.Caption += " Height within a row is the share of time."
	}
	if len(t.Bottleneck) > 0 {
		chart.Legend = append(slices.Clip(t.Legend), Key{Marked, "bottleneck"})
	}
	return chart
}

func (t Timeline) bands(cells int) (bands []band, bandOf []int) {
	most := (len(t.Rows) + maxRows - 1) / maxRows
	for row := range t.Rows {
		marked := slices.Contains(t.Bottleneck, row)
		if row%most == 0 || marked || bands[len(bands)-1].marked {
			b := band{first: row, marked: marked}
			for range t.Legend {
				b.layers = append(b.layers, make([]float64, cells))
			}
			bands = append(bands, b)
		}
		bands[len(bands)-1].rows++
		bandOf = append(bandOf, len(bands)-1)
	}
	return bands, bandOf
}

// keys returns the inks of a band's kinds of span.
func (t Timeline) keys(b band) []Key {
	if b.marked {
		return slices.Repeat([]Key{{Ink: Marked}}, len(t.Legend))
	}
	return t.Legend
}

// label gives a band's busy time as a share of the axis, or of its spans if these show its waits.
func (t Timeline) label(b band) rowLabel {
	whole := t.X.Max * float64(b.rows)
	if slices.ContainsFunc(t.Legend, func(k Key) bool { return k.Ink == Waste }) {
		whole = b.busy + b.idle
	}
	label := rowLabel{First: t.Rows[b.first], Busy: strconv.FormatFloat(100*ratio(b.busy, whole), 'f', 1, 64), Marked: b.marked}
	if b.rows > 1 {
		label.Last = t.Rows[b.first+b.rows-1]
	}
	return label
}
