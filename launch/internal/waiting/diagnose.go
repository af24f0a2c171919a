package waiting

import (
	"maps"
	"slices"
	"time"
)

// ExitedRankTimeout is how long a call must have waited for a rank that has exited before the diagnosis says
// that the call can never finish. It leaves time for data that the rank sent before its exit to arrive.
const ExitedRankTimeout = 10 * time.Second

// A Diagnosis says why a rank waits.
type Diagnosis struct {
	// Culprits are the ranks at fault. There are none if all ranks are in the same call.
	Culprits []int
	// Unresponsive lists the culprits that have stopped reporting. The caller should send these ranks
	// SIGURG, so that they write their stacks.
	Unresponsive []int
	// NeedsExitedRank is true if a call is certain never to finish, because it needs a rank that has exited.
	NeedsExitedRank bool
	// Fix says what to change in the script, if the wait is known to come from a mistake there.
	Fix string

	fault            string        // what the culprits have done, as it follows "has" or "have"
	faultIsException bool          // whether their fault is the exception that they are handling
	ranks            []rank        // a copy from the time of the diagnosis
	waitsFor         map[int][]int // for each waiting rank, the ranks that it waits for
}

// Diagnose finds the culprits for a rank that waits, or that has had a secondary failure. It goes from
// that rank to the ranks that it waits for, and on from those, until it reaches ranks that do not wait.
func (w *Watcher) Diagnose(start int) *Diagnosis {
	w.mu.Lock()
	defer w.mu.Unlock()
	d := &Diagnosis{fault: "not arrived", ranks: slices.Clone(w.ranks), waitsFor: map[int][]int{}}
	var waiters []int
	for queue, seen := []int{start}, map[int]bool{start: true}; len(queue) > 0; queue = queue[1:] {
		i := queue[0]
		members, missing, waits := w.awaitedBy(i)
		if !waits {
			d.Culprits = append(d.Culprits, i)
			continue
		}
		waiters, d.waitsFor[i] = append(waiters, i), missing
		for _, other := range members {
			_, alsoWaits := w.ranks[other].blockingCall()
			if !seen[other] && (alsoWaits || slices.Contains(missing, other)) {
				seen[other], queue = true, append(queue, other)
			}
		}
	}
	slices.Sort(waiters)
	slices.Sort(d.Culprits)

	d.NeedsExitedRank = slices.ContainsFunc(waiters, func(i int) bool { return w.needsExitedRank(i, d.waitsFor[i]) })
	exited := w.countRanks(d.Culprits, (*rank).exitedInOrder)
	if d.NeedsExitedRank || exited > 0 && exited == len(d.Culprits) {
		d.Fix = "every rank must make the same collective calls, so let none leave its loop before the others"
	}
	if len(d.Culprits) == 0 {
		w.explainDeadlock(d, waiters)
	} else if exited == len(d.Culprits) && exited > len(waiters) && len(waiters) > 0 {
		// Most ranks have finished, so the few that still wait are more likely to be the ones at fault.
		d.Culprits, d.fault = waiters, "gone on after the others finished"
	}
	d.Unresponsive = w.selectRanks(d.Culprits, (*rank).isUnresponsive)
	for _, i := range d.Unresponsive {
		w.ranks[i].stackDump = nil // An older stack must not be taken for the one that is now asked for.
	}
	return d
}

// awaitedRanks returns all ranks that some rank waits for. A rank may be listed more than once.
func (d *Diagnosis) awaitedRanks() []int {
	return slices.Concat(slices.Collect(maps.Values(d.waitsFor))...)
}

// needsExitedRank reports whether the call of rank i can never finish, because some of the missing ranks have
// exited. The launcher then ends the job without any timeout, so the answer must be certain. The members of
// the call must be known, and so must the fact that the rank which exited never made the call.
func (w *Watcher) needsExitedRank(i int, missing []int) bool {
	r := &w.ranks[i]
	c, blocked := r.blockingCall()
	switch {
	case !blocked || r.secondaryFailure || c.P2P || time.Duration(c.Seconds)*time.Second < ExitedRankTimeout:
		return false
	case c.Members != nil:
		missing = w.notInUnrecordedCall(c)
	case w.groups[c.Group] == nil:
		return false
	case w.countRanks(missing, func(other *rank) bool { return other.exitedInOrder() && len(other.arrived) > 0 }) > 0:
		return true
	}
	// There is no record of the calls that the exited ranks made. So the answer is certain only if the call
	// waits for no rank that is still running.
	isGone := func(other *rank) bool { return other.exitedInOrder() || other.hasExited() && !other.hasReported }
	return len(missing) > 0 && w.countRanks(missing, isGone) == len(missing)
}

// awaitedBy returns the members of the group that rank i waits in, and those members that it waits for.
// The last result is false if the rank does not wait.
func (w *Watcher) awaitedBy(i int) (members, missing []int, waits bool) {
	r := &w.ranks[i]
	c, blocked := r.blockingCall()
	members = w.groups[c.Group]
	switch {
	case r.secondaryFailure: // The call has failed, so it is no longer known which group it was in.
		for _, group := range slices.Sorted(maps.Keys(r.arrived)) {
			missing = append(missing, w.notArrivedAt(group, r.arrived[group])...)
		}
		if len(r.arrived) == 0 { // The rank failed in init_process_group.
			missing = w.selectRanks(w.allRanks, func(other *rank) bool {
				return !other.secondaryFailure && !other.last.Joined && len(other.last.Pending) == 0
			})
		}
		return missing, missing, true
	case !blocked || r.hasExited():
		return nil, nil, false
	case c.Members != nil && c.Name != newGroupCall:
		return c.Members, w.notInUnrecordedCall(c), true
	case len(w.notInUnrecordedCall(c)) > 0: // Under NCCL, new_group can also wait for ranks that are not members.
		return w.allRanks, w.notInUnrecordedCall(c), true
	case members == nil: // The group is not known, so any rank that does not wait may be the cause.
		return w.allRanks, w.selectRanks(w.allRanks, func(other *rank) bool { return !other.isWaiting() }), true
	case !c.P2P:
		return members, w.notArrivedAt(c.Group, c.Seq), true
	case w.peerOf(c) >= 0:
		return members, []int{w.peerOf(c)}, true
	}
	return members, slices.DeleteFunc(slices.Clone(members), func(other int) bool { return other == i }), true
}

// notInUnrecordedCall takes a call that no flight recorder has seen, and returns those of its members that
// are not waiting in the same call.
func (w *Watcher) notInUnrecordedCall(c call) []int {
	return w.selectRanks(c.Members, func(r *rank) bool {
		theirs, _ := r.blockingCall()
		return !r.isWaiting() || theirs.Name != c.Name || theirs.Seq != c.Seq
	})
}

// notArrivedAt returns the members of a group that have not called a collective. It includes unresponsive
// members, because those cannot do their part even if they have made the call.
func (w *Watcher) notArrivedAt(group string, seq int64) []int {
	return w.selectRanks(w.groups[group], func(r *rank) bool { return r.arrived[group] < seq || r.isUnresponsive() })
}
