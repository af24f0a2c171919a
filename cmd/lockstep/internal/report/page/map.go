package page

// A Map is a chart of rectangles on two axes.
type Map struct {
	Title, Caption string
	X, Y           Axis
	Legend         []Key
	Blocks         []Block
}

// A Block is a rectangle of a [Map], in the units of its axes.
type Block struct {
	Left, Right, Low, High float64
	Ink                    Ink
	Note                   string
}

// MaxBlocks is the most rectangles that a chart draws one by one.
const MaxBlocks = 2500

// Chart draws the first [MaxBlocks] blocks.
func (m Map) Chart() Chart {
	const height = 320
	chart := plot(m.Title, m.Caption, m.Legend, m.X, m.Y, height)
	for _, b := range m.Blocks[:min(len(m.Blocks), MaxBlocks)] {
		chart.Shapes = append(chart.Shapes, block(b.Ink, b.Note,
			m.X.scale(b.Left, plotWidth), m.X.scale(b.Right, plotWidth), height-m.Y.scale(b.High, height), height-m.Y.scale(b.Low, height)))
	}
	return chart
}

// block draws a rectangle, with an edge if that leaves something of it to see.
func block(ink Ink, note string, left, right, top, bottom float64) shape {
	class := string(ink)
	if right-left >= 3 && bottom-top >= 3 {
		class += " edged"
	}
	return shape{class, rectangle(left, right, top, bottom), note}
}
