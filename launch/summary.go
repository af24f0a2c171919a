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
	// Culprit is nil unless the job failed because of a rank.
	Culprit *Culprit `json:"culprit"`
	// Slowest is the rank that the others keep waiting for, or nil if none stands out.
	Slowest *int `json:"slowest"`
	// Cause is "loading", "batches" or "machine", if the ranks use a PackedLoader and its timings
	// explain the waiting.
	Cause string `json:"cause,omitempty"`

	Attempts int           `json:"attempts"`
	Seconds  float64       `json:"seconds"` // from the first collective after start-up to the last
	Ranks    []RankSummary `json:"ranks"`
	// BinSeconds is the time that each entry of a timeline stands for.
	BinSeconds float64 `json:"bin_seconds"`
}

// A Culprit is a rank, and the innermost line of the user's code that it was on, if that is known.
type Culprit struct {
	Rank  int     `json:"rank"`
	Where *string `json:"where"`
}

// A RankSummary says how long one rank waited, and how long the other ranks waited for it.
type RankSummary struct {
	Rank           int     `json:"rank"`
	Node           string  `json:"node"`
	WaitedSeconds  float64 `json:"waited_seconds"`
	WaitedFor      *int    `json:"waited_for"`      // the rank that it waited for most
	AwaitedSeconds float64 `json:"awaited_seconds"` // the sum of the other ranks' waits for this rank
	Timeline       []uint8 `json:"-"`               // for each bin of time, the percentage that it waited
}

// orNil returns a pointer to the value, or nil if the value is the one that stands for none.
func orNil[T comparable](value, none T) *T {
	if value == none {
		return nil
	}
	return &value
}

func roundToMilliseconds(seconds float64) float64 { return math.Round(1000*seconds) / 1000 }

// summarize returns the summary of an attempt. The error is the one that ended the attempt, or nil.
func summarize(w *world, totals waiting.Totals, err error) *Summary {
	s := &Summary{
		Slowest:    orNil(totals.Slowest, -1),
		Cause:      totals.Cause,
		Attempts:   w.attempt + 1,
		Seconds:    roundToMilliseconds(totals.Seconds),
		BinSeconds: totals.BinSeconds,
	}
	for i, r := range totals.Ranks {
		s.Ranks = append(s.Ranks, RankSummary{
			Rank:           i,
			Node:           w.ranks[i].worker.Node.Name,
			WaitedSeconds:  roundToMilliseconds(r.WaitedSeconds),
			WaitedFor:      orNil(r.WaitedFor, -1),
			AwaitedSeconds: roundToMilliseconds(r.AwaitedSeconds),
			Timeline:       r.Timeline,
		})
	}
	if f, failed := errors.AsType[*Failure](err); failed && f.lostRank != nil {
		s.Culprit = &Culprit{Rank: f.lostRank.globalRank}
	} else if failed && f.Rank >= 0 {
		s.Culprit = &Culprit{f.Rank, orNil(f.Where, "")}
	}
	return s
}

// Waited returns the share of the time that a rank waited, averaged over the ranks.
func (s *Summary) Waited() (share float64) {
	for _, r := range s.Ranks {
		share += r.WaitedSeconds / max(s.Seconds, 1e-3) / float64(len(s.Ranks))
	}
	return share
}

const (
	// minSecondsForFindings is the shortest job that gets findings. A shorter job's timings are mostly noise.
	minSecondsForFindings = 2
	// notableSharedWait is the share of the time above which waiting is reported even though no single rank
	// is the slowest. It is higher than the threshold for a slowest rank, because there is less to act on.
	notableSharedWait = 2 * waiting.SignificantShare
)

// Findings says in a line or two which rank the others waited for. It returns nil if the waiting was insignificant.
func (s *Summary) Findings() (lines []string) {
	switch {
	case s.Seconds < minSecondsForFindings:
		return nil
	case s.Slowest != nil && 0 <= *s.Slowest && *s.Slowest < len(s.Ranks):
		slow, n := s.Ranks[*s.Slowest], float64(len(s.Ranks))
		others := (s.Waited()*n - slow.WaitedSeconds/s.Seconds) / max(n-1, 1)
		lines = append(lines, fmt.Sprintf("rank %d on %s was the slowest: the others waited for %.0f%% of %.1f s", slow.Rank, slow.Node, 100*others, s.Seconds))
	case s.Waited() > notableSharedWait:
		lines = append(lines, fmt.Sprintf("the ranks waited for %.0f%% of %.1f s, and %s", 100*s.Waited(), s.Seconds, s.describeMostAwaited()))
	default:
		return nil
	}
	if advice := adviceByCause[s.Cause]; advice != "" {
		lines = append(lines, advice)
	}
	return lines
}

// describeMostAwaited says how much of the waiting was for one rank. A rank can cause all of the waiting
// without being the slowest, by coming late only once or twice.
func (s *Summary) describeMostAwaited() string {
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

var adviceByCause = map[string]string{
	waiting.CauseLoading: "it was slow to load its batches: raise PackedLoader's num_workers, or look at that node's disk",
	waiting.CauseBatches: "the batches were uneven: PackedLoader balances best with a shuffled order and a larger max_tokens",
	waiting.CauseMachine: "its batches were no heavier and came no later, so look at its GPU, or at what else that rank does",
}
