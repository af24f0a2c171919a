package launch

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/launch/internal/waiting"
)

// A Summary says how a job's last attempt went. Its times leave out start-up, and any time
// for which the whole job was suspended.
type Summary struct {
	// Culprit is nil unless a rank is why the job failed.
	Culprit *Culprit `json:"culprit"`
	// Slowest is the rank that the others keep waiting for, or nil if none stands out.
	Slowest *int `json:"slowest"`
	// Cause is "loading", "batches" or "machine", if the ranks use a PackedLoader and that tells.
	Cause string `json:"cause,omitempty"`

	Attempts int           `json:"attempts"`
	Seconds  float64       `json:"seconds"` // from the first collective that counts to the last
	Ranks    []RankSummary `json:"ranks"`
	// BinSeconds is the time that each entry of a timeline stands for.
	BinSeconds float64 `json:"bin_seconds"`
}

// A Culprit is a rank, and the innermost line of the user's code that it was on, if that is known.
type Culprit struct {
	Rank  int     `json:"rank"`
	Where *string `json:"where"`
}

// A RankSummary is one rank's waiting.
type RankSummary struct {
	Rank           int     `json:"rank"`
	Node           string  `json:"node"`
	WaitedSeconds  float64 `json:"waited_seconds"`
	WaitedFor      *int    `json:"waited_for"`      // the rank that it waited for most
	AwaitedSeconds float64 `json:"awaited_seconds"` // the sum of the other ranks' waits for this rank
	Timeline       []uint8 `json:"-"`               // the percentage of each bin that it waited
}

func orNil[T comparable](value, none T) *T {
	if value == none {
		return nil
	}
	return &value
}

func milliseconds(seconds float64) float64 { return math.Round(1000*seconds) / 1000 }

func (a *attempt) summarize() *Summary {
	t := a.watch.Tally()
	s := &Summary{Slowest: orNil(t.Slowest, -1), Cause: t.Cause, Attempts: a.world.attempt + 1, Seconds: milliseconds(t.Seconds), BinSeconds: t.BinSeconds}
	for i, r := range t.Ranks {
		s.Ranks = append(s.Ranks, RankSummary{i, a.ranks[i].worker.Node.Name, milliseconds(r.Waited), orNil(r.For, -1), milliseconds(r.Awaited), r.Percent})
	}
	if f, failed := errors.AsType[*Failure](a.verdict); failed && f.lost != nil {
		s.Culprit = &Culprit{Rank: f.lost.global}
	} else if failed && f.Rank >= 0 {
		s.Culprit = &Culprit{f.Rank, orNil(f.Where, "")}
	}
	return s
}

// Waited returns the share of the time that the mean rank waited.
func (s *Summary) Waited() (share float64) {
	for _, r := range s.Ranks {
		share += r.WaitedSeconds / max(s.Seconds, 1e-3) / float64(len(s.Ranks))
	}
	return share
}

// Findings says in a line or two who the ranks waited for, if that matters.
func (s *Summary) Findings() (lines []string) {
	const leastSeconds = 2
	switch {
	case s.Seconds < leastSeconds:
		return nil
	case s.Slowest != nil && 0 <= *s.Slowest && *s.Slowest < len(s.Ranks):
		slow, n := s.Ranks[*s.Slowest], float64(len(s.Ranks))
		others := (s.Waited()*n - slow.WaitedSeconds/s.Seconds) / max(n-1, 1)
		lines = append(lines, fmt.Sprintf("rank %d on %s was the slowest: the others waited for %.0f%% of %.1f s", slow.Rank, slow.Node, 100*others, s.Seconds))
	case s.Waited() > 2*waiting.Matters:
		lines = append(lines, fmt.Sprintf("the ranks waited for %.0f%% of %.1f s, and %s", 100*s.Waited(), s.Seconds, s.mostAwaited()))
	default:
		return nil
	}
	if cause := causes[s.Cause]; cause != "" {
		lines = append(lines, cause)
	}
	return lines
}

// mostAwaited says how much of the waiting was for one rank. A rank can cause all of the waiting
// without being the slowest, by coming late only once or twice.
func (s *Summary) mostAwaited() string {
	var all float64
	for _, r := range s.Ranks {
		all += r.WaitedSeconds
	}
	most := slices.MaxFunc(s.Ranks, func(a, b RankSummary) int { return cmp.Compare(a.AwaitedSeconds, b.AwaitedSeconds) })
	percent := min(100*most.AwaitedSeconds/all, 100)
	if percent > 50 {
		return fmt.Sprintf("%.0f%% of that waiting was for rank %d on %s", percent, most.Rank, most.Node)
	}
	return fmt.Sprintf("at most %.0f%% of that waiting was for any one rank", math.Ceil(percent))
}

var causes = map[string]string{
	"loading": "it was slow to load its batches: raise PackedLoader's num_workers, or look at that node's disk",
	"batches": "the batches were uneven: PackedLoader balances best with a shuffled order and a larger max_tokens",
	"machine": "its batches were no heavier and came no later, so look at its GPU, or at what else that rank does",
}
