package launch

import (
	"slices"
	"testing"
)

func TestFindingsNameARankThatCausedMostOfTheWaiting(t *testing.T) {
	for want, ranks := range map[string][]RankSummary{
		"the ranks waited for 30% of 10.0 s, and 100% of that waiting was for rank 1 on b": {
			{WaitedSeconds: 9}, {Rank: 1, Node: "b", AwaitedSeconds: 9}, {Rank: 2},
		},
		"the ranks waited for 20% of 10.0 s, and at most 34% of that waiting was for any one rank": slices.Repeat(
			[]RankSummary{{WaitedSeconds: 2, AwaitedSeconds: 2}}, 3),
	} {
		if got := (&Summary{Seconds: 10, Ranks: ranks}).Findings(); !slices.Equal(got, []string{want}) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
