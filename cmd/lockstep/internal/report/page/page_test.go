package page

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func paths(c Chart, class string) (found []string) {
	for _, s := range c.Shapes {
		if strings.HasPrefix(s.Class, class) {
			found = append(found, s.Path)
		}
	}
	return found
}

func twoRows() Timeline {
	return Timeline{
		X: Axis{Max: 4}, Legend: []Key{{Ink: Main}, {Ink: Second}}, Rows: []string{"a", "b"},
		Spans: slices.Values([]Span{{Row: 0, Start: 0, End: 1}, {Row: 0, Kind: 1, Start: 1, End: 4}, {Row: 1, Start: 2, End: 3}}),
		Note:  func(Span) string { return "" },
	}
}

func TestTimelineDrawsFewSpansSingly(t *testing.T) {
	timeline := twoRows()
	timeline.Bottleneck = []int{1}
	c := timeline.Chart()
	got := slices.Concat(paths(c, "main"), paths(c, "second"), paths(c, "marked"))
	if want := []string{"M0 1.5h240v21h-240z", "M240 1.5h720v21h-720z", "M480 25.5h240v21h-240z"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if want := []rowLabel{{"a", "", "100.0", false}, {"b", "", "25.0", true}}; !slices.Equal(c.Rows, want) {
		t.Errorf("got %v, want %v", c.Rows, want)
	}
}

func TestTimelineStacksSharesOfTime(t *testing.T) {
	timeline := twoRows()
	timeline.Slots = 2
	c := timeline.Chart()
	got := []string{paths(c, "main")[0], paths(c, "second")[0]}
	if want := []string{"M0 22.5H0V12H480V22.5H960V22.5z", "M0 22.5H0V1.5H960V22.5z"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTimelineMergesRowsButNotTheBottleneck(t *testing.T) {
	timeline := twoRows()
	timeline.Rows, timeline.Bottleneck = nil, []int{4}
	for row := range 3 * maxRows {
		timeline.Rows = append(timeline.Rows, fmt.Sprint(row))
	}
	want := []rowLabel{{"0", "2", "41.7", false}, {"3", "", "0.0", false}, {"4", "", "0.0", true}, {"5", "", "0.0", false}, {"6", "8", "0.0", false}}
	if got := timeline.Chart().Rows; len(got) != maxRows+2 || !slices.Equal(got[:5], want) {
		t.Errorf("got %v, want it to start with %v", got, want)
	}
}

func TestAverageSplitsValuesBetweenColumns(t *testing.T) {
	if got, want := average([]float64{4, 8, 0, 0, 4, 4, 4, 4}, 3), []float64{4.5, 2, 4}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTicks(t *testing.T) {
	for axis, want := range map[Axis][]tick{
		{Max: 0}:                {{"0", "0"}},
		{Max: 2}:                {{"0", "0"}, {"50", "1"}, {"100", "2"}},
		{Max: 1_250_000}:        {{"0", "0"}, {"40", "500k"}, {"80", "1M"}},
		{Max: 1280, Unit: 1024}: {{"0", "0"}, {"40", "0.5"}, {"80", "1"}},
		{Max: 0, Unit: 1 << 20}: {{"0", "0"}},
	} {
		if got := axis.ticks(5); !reflect.DeepEqual(got, want) {
			t.Errorf("%v: got %v, want %v", axis, got, want)
		}
	}
}

// The largest page is offload's: a full map with the longest names, and two full charts of columns.
func TestLargestPageIsUnderTwoMegabytes(t *testing.T) {
	m := Map{X: Axis{Max: 7}, Y: Axis{Max: 7}}
	m.Blocks = slices.Repeat([]Block{{1, 2, 1, 2, Neutral, strings.Repeat(`"`, 1000)}}, 2*MaxBlocks)
	values := make([]float64, maxColumns)
	for i := range values {
		values[i] = float64(i % 7)
	}
	columns := Columns{
		Legend: []Key{{Ink: Main}, {Ink: Second}, {Ink: Neutral}}, Values: [][]float64{values, values, values},
		Note: func(int) string { return strings.Repeat("x", 1000) },
	}.Chart()
	var html strings.Builder
	if err := (&Page{Charts: []Chart{m.Chart(), columns, columns}}).Write(&html); err != nil || html.Len() >= 2e6 {
		t.Errorf("wrote %d bytes with error %v", html.Len(), err)
	}
}
