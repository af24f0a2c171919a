// Package page draws a report as one HTML file that has no scripts and loads nothing.
//
// Charts take data of any size and draw a bounded amount: single blocks while there are few, and
// averages over a fixed number of columns beyond that. All text is escaped and cut to a limit.
package page

import (
	_ "embed"
	"html/template"
	"io"
	"strconv"
	"strings"
)

// These limits keep a page below 2 MB.
const (
	maxColumns = plotWidth
	maxCells   = 160 // in a row of a timeline
	maxRows    = 48
	maxRunes   = 100 // of a name or a note
)

// An Ink is a colour, chosen by its meaning.
type Ink string

// The inks.
const (
	Main    Ink = "main"    // what the plan does
	Second  Ink = "second"  // another kind of that
	Neutral Ink = "neutral" // bounds, and what never changes
	Waste   Ink = "waste"   // waiting, and baselines
	Marked  Ink = "marked"  // the bottleneck
)

// A Page opens with its headline and comparisons, which charts and facts then explain.
type Page struct {
	Command     string // such as "pack"
	Subject     string // the user's file
	Headline    string
	Comparisons []Comparison
	Charts      []Chart
	Facts       []Fact
	Warnings    []string
}

// A Comparison puts a result beside its bound and its baselines.
type Comparison struct {
	Title string
	Bars  []Bar
}

// A Bar is one figure of a comparison.
type Bar struct {
	Label, Text string
	Value       float64
	Ink         Ink
}

// Percent is a bar's length.
func (c Comparison) Percent(bar Bar) string {
	var longest float64
	for _, b := range c.Bars {
		longest = max(longest, b.Value)
	}
	return percent(bar.Value, longest)
}

// A Fact is a line of the command's summary.
type Fact struct{ Label, Text string }

var (
	//go:embed page.html
	markup string
	//go:embed page.css
	style string
)

// Write writes the page.
func (p *Page) Write(w io.Writer) error {
	// Parsed here, so that commands with no report do not pay for it.
	t, err := template.New("page").Funcs(template.FuncMap{"clip": clip, "style": func() template.CSS { return template.CSS(style) }}).Parse(markup)
	if err != nil {
		return err
	}
	return t.Execute(w, p)
}

// clip cuts the middle out of a long text, since names tend to differ at both ends.
func clip(text string) string {
	runes := []rune(text)
	if len(runes) > maxRunes {
		return string(runes[:maxRunes/2]) + "…" + string(runes[len(runes)-maxRunes/2:])
	}
	return string(runes)
}

func percent(part, whole float64) string { return decimal(100*ratio(part, whole), 2) }

// ratio is 0 where there is no whole, as in an empty plan.
func ratio(part, whole float64) float64 {
	if whole <= 0 {
		return 0
	}
	return part / whole
}

// decimal rounds to at least one place, and drops the zeros at the end.
func decimal(x float64, places int) string {
	return strings.TrimSuffix(strings.TrimRight(strconv.FormatFloat(x, 'f', places, 64), "0"), ".")
}
