// Package report presents what planners found.
package report

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/lockstep/lockstep/internal/plain"
)

// A Summary is a few labelled lines for a person to read.
type Summary []Line

// A Line is one fact of a summary.
type Line struct{ Label, Text string }

func (s *Summary) add(label, format string, args ...any) {
	*s = append(*s, Line{label, fmt.Sprintf(format, args...)})
}

func (s Summary) String() string {
	width := 0
	for _, line := range s {
		width = max(width, len(line.Label))
	}
	var b strings.Builder
	for _, line := range s {
		fmt.Fprintf(&b, "%-*s  %s\n", width, plain.Line(line.Label), plain.Line(line.Text))
	}
	return b.String()
}

// JSON writes a planner's figures for a program to read.
func JSON(w io.Writer, figures any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(figures)
}

// writeRow writes a line of a table.
func writeRow(table *tabwriter.Writer, cells ...string) {
	fmt.Fprintln(table, plain.Line(strings.Join(cells, "\t")))
}
