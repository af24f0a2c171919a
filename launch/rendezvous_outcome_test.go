package launch

import (
	"errors"
	"reflect"
	"testing"

	"github.com/lockstep/lockstep/internal/hint"
)

func TestAMemberReportsWhatTheHostsSupervisorReturned(t *testing.T) {
	summary := &Summary{Attempts: 2, Culprit: &Culprit{Rank: 1}, Ranks: []RankSummary{{Node: "a", Timeline: []uint8{0, 50}}, {Rank: 1, Node: "b"}}}
	failure := &Failure{Rank: 1, Code: 7, Where: "train.py:9", text: hint.Text{"failed", hint.Break, "badly"}}

	gotSummary, err := fromOutcome(toOutcome(summary, hint.With(failure, "raise {Grace}")))
	if !reflect.DeepEqual(gotSummary, summary) {
		t.Errorf("got the summary %+v", gotSummary)
	}
	got, _ := errors.AsType[*Failure](err)
	if got == nil || got.Rank != 1 || got.Code != 7 || got.Where != "train.py:9" || got.Error() != "failed\nbadly" || hint.Of(err) != "raise Grace" {
		t.Errorf("got %#v, with the fix %q", got, hint.Of(err))
	}
	if gotSummary, err := fromOutcome(toOutcome(nil, nil)); gotSummary != nil || err != nil {
		t.Errorf("for a success without a summary, got %+v and %v", gotSummary, err)
	}
}
