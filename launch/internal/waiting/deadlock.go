package waiting

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// explainDeadlock sets the culprits of a diagnosis in which every rank waits. It tries the explanations
// from the most specific to the least.
func (w *Watcher) explainDeadlock(d *Diagnosis, waiters []int) {
	raised := w.selectRanks(waiters, func(r *rank) bool { return r.last.Handling != nil && !r.secondaryFailure })
	if 0 < len(raised) && len(raised) < len(waiters) {
		d.Culprits, d.fault, d.faultIsException = raised, "raised an exception, and then waited for the others", true
		d.Fix = "mend that exception; a finally or except block must not wait for other ranks, since they may never come to it"
		return
	}
	if d.Culprits = w.findP2PCycle(waiters, d.waitsFor); len(d.Culprits) > 0 {
		d.fault = "made sends or receives that wait for each other in a cycle"
		d.Fix = "let one rank receive while its peer sends, or use batch_isend_irecv"
		return
	}
	if paired := slices.DeleteFunc(slices.Clone(waiters), func(i int) bool { return !w.hasCounterpart(i, d.waitsFor[i]) }); len(paired) > 0 {
		d.Culprits, d.fault = paired, "made sends and receives that pair up, but do not finish"
		d.Fix = "check that each send and its receive have the same tag and size; if so, look at the link between these ranks"
		return
	}
	d.Culprits, d.fault = w.findMismatchedRanks(waiters, d.awaitedRanks())
	switch {
	case len(d.Culprits) == 0:
	case w.countRanks(waiters, func(r *rank) bool { c, _ := r.blockingCall(); return c.Name == newGroupCall }) > 0:
		d.Fix = "every rank must call new_group for every group, in the same order, even if it is not a member"
	default:
		d.Fix = "every rank must make the same collective calls, so look for one under a condition such as if rank == 0"
	}
}

// findMismatchedRanks splits the waiting ranks into sets by the call that they made. If all made the same
// call, it splits them by the line that they are on instead. It blames the smallest set, and says how that
// set differs. It returns no ranks if all have the same call and line.
//
// If all sets have the same size, it looks for a single set that is awaited in one process group while it
// conflicts with another set in a second group. If there is no such set, it blames all ranks.
func (w *Watcher) findMismatchedRanks(waiters, awaited []int) (culprits []int, fault string) {
	callKey := func(r *rank) string {
		c, _ := r.blockingCall()
		return fmt.Sprint(c.Group, c.Seq, c.Name, c.Arguments, c.Members)
	}
	for _, key := range []func(*rank) string{callKey, (*rank).where} {
		byKey := map[string][]int{}
		for _, i := range waiters {
			if r := &w.ranks[i]; !r.secondaryFailure {
				byKey[key(r)] = append(byKey[key(r)], i)
			}
		}
		if len(byKey) < 2 {
			continue
		}
		sets := slices.SortedFunc(maps.Values(byKey), func(a, b []int) int { return cmp.Or(len(a)-len(b), b[0]-a[0]) })
		smallest, largest := sets[0], sets[len(sets)-1]
		rareCall, _ := w.ranks[smallest[0]].blockingCall()
		commonCall, _ := w.ranks[largest[0]].blockingCall()
		suspects := slices.DeleteFunc(slices.Clone(sets), func(set []int) bool {
			return !slices.Contains(awaited, set[0]) || !w.conflictsWithAnotherSet(set[0], sets)
		})
		switch tie := len(smallest) == len(largest); {
		case tie && len(suspects) == 1:
			return suspects[0], "made a different call"
		case tie:
			return slices.Concat(sets...), "made different calls"
		case rareCall.Group == commonCall.Group && rareCall.Seq > commonCall.Seq && !rareCall.P2P && rareCall.Group != "":
			return smallest, "made a call that the others did not, before the one below"
		}
		return smallest, "made a different call"
	}
	return nil, ""
}

// conflictsWithAnotherSet takes the first rank of a set. It reports whether the ranks of another set are at
// the same sequence number of the same process group, where they should have made the same call.
func (w *Watcher) conflictsWithAnotherSet(i int, sets [][]int) bool {
	own, _ := w.ranks[i].blockingCall()
	return slices.ContainsFunc(sets, func(set []int) bool {
		theirs, _ := w.ranks[set[0]].blockingCall()
		return set[0] != i && theirs.Group == own.Group && theirs.Seq == own.Seq
	})
}
