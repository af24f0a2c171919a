package reshard

import "github.com/lockstep/lockstep/internal/ints"

// survey returns the figures that hold for any plan of these routes.
//
// A receiver must take in all that it lacks. Each byte that anyone lacks must leave one of its
// holders, so some holder of a set sends at least an equal share of what only that set holds.
func survey(routes []*route, ranks int, opts Options) (s Summary) {
	lacks, sole := make([]int64, ranks), map[*set]int64{}
	sends, receives := make([]bool, ranks), make([]bool, ranks)
	var leaving int64
	for _, r := range routes {
		s.Bytes += r.bytes
		s.Senders += mark(sends, r.holders)
		s.Receivers += mark(receives, r.receivers)
		lacking := r.lacking()
		for _, rank := range lacking {
			lacks[rank] += r.bytes
			s.MinBusiestBytes = max(s.MinBusiestBytes, lacks[rank])
		}
		if len(lacking) > 0 {
			leaving, sole[r.holders] = leaving+r.bytes, sole[r.holders]+r.bytes
			s.MinBusiestBytes = max(s.MinBusiestBytes, ints.CeilDiv(sole[r.holders], int64(len(r.holders.ranks))))
		}
	}
	s.MinBusiestBytes = max(s.MinBusiestBytes, ints.CeilDiv(leaving, int64(max(s.Senders, 1))))
	s.LowerBound, s.Broadcast = opts.duration(s.MinBusiestBytes), opts.duration(s.Bytes)
	return s
}

// mark marks the ranks of a set, and returns how many were new.
func mark(marked []bool, s *set) (added int) {
	for _, rank := range s.ranks {
		if !marked[rank] {
			marked[rank], added = true, added+1
		}
	}
	return added
}

// measure adds the figures of one plan to a survey.
func measure(plan *Plan, s Summary, ranks int) Summary {
	sent, received := make([]int64, ranks), make([]int64, ranks)
	for _, t := range plan.Transfers {
		bytes := plan.Buckets[t.Bucket].Bytes
		sent[t.From] += bytes
		received[t.To] += bytes
		s.Steps, s.LargestBucket = t.Step+1, max(s.LargestBucket, bytes)
	}
	for rank := range ranks {
		if through := max(sent[rank], received[rank]); through > s.BusiestBytes {
			s.BusiestRank, s.BusiestBytes = rank, through
		}
	}
	s.Transfers, s.Makespan = len(plan.Transfers), plan.makespan()
	return s
}
