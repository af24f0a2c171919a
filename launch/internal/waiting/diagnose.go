package waiting

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

// HopelessAfter is how long a call must have waited for a rank that has exited to be called hopeless.
const HopelessAfter = 10 * time.Second

// A Diagnosis says why a rank waits.
type Diagnosis struct {
	// Culprits are the sources of the wait or, if all wait, those that differ from the rest.
	// There are none if all are in the same call.
	Culprits []int
	// Silent lists the culprits that should be sent SIGURG for their stacks.
	Silent []int
	// Hopeless says that a call is known to need a rank that has exited.
	Hopeless bool
	// Fix says what to change in the script, if the wait is known to be a mistake there.
	Fix string

	fault    string // of the culprits, as in "not arrived"
	raised   bool   // the culprits' fault is the exception that they are handling
	ranks    []rank // as they were
	awaiting map[int][]int
}

// Diagnose follows a rank's wait to its sources. The rank may also have failed for want of others.
func (w *Watch) Diagnose(start int) *Diagnosis {
	w.mu.Lock()
	defer w.mu.Unlock()
	d := &Diagnosis{fault: "not arrived", ranks: slices.Clone(w.ranks), awaiting: map[int][]int{}}
	var waiters []int
	for queue, seen := []int{start}, map[int]bool{start: true}; len(queue) > 0; queue = queue[1:] {
		i := queue[0]
		members, missing, waits := w.missing(i)
		if !waits {
			d.Culprits = append(d.Culprits, i)
			continue
		}
		waiters, d.awaiting[i] = append(waiters, i), missing
		for _, other := range members {
			_, alsoWaits := w.ranks[other].waitsIn()
			if !seen[other] && (alsoWaits || slices.Contains(missing, other)) {
				seen[other], queue = true, append(queue, other)
			}
		}
	}
	slices.Sort(waiters)
	slices.Sort(d.Culprits)

	d.Hopeless = slices.ContainsFunc(waiters, func(i int) bool { return w.hopeless(i, d.awaiting[i]) })
	finished := w.count(d.Culprits, (*rank).finished)
	if d.Hopeless || finished > 0 && finished == len(d.Culprits) {
		d.Fix = "every rank must make the same collective calls, so let none leave its loop before the others"
	}
	if len(d.Culprits) == 0 {
		w.explainDeadlock(d, waiters)
	} else if finished == len(d.Culprits) && finished > len(waiters) && len(waiters) > 0 {
		d.Culprits, d.fault = waiters, "gone on after the others finished"
	}
	for _, i := range d.Culprits {
		if w.ranks[i].silent() {
			d.Silent, w.ranks[i].dump = append(d.Silent, i), nil
		}
	}
	return d
}

func (r *rank) finished() bool { return r.ending != "" && r.last.Final }

// hopeless reports whether a rank's call cannot end, because ranks that it needs have exited. That ends
// the job without a timeout, so it must be certain: the call's members must be known, and so must the
// fact that the rank which exited never made the call.
func (w *Watch) hopeless(i int, missing []int) bool {
	r := &w.ranks[i]
	c, waits := r.waitsIn()
	switch {
	case !waits || r.echo || c.P2P || time.Duration(c.Seconds)*time.Second < HopelessAfter:
		return false
	case c.Members != nil:
		missing = w.absent(c)
	case w.groups[c.Group] == nil:
		return false
	case w.count(missing, func(o *rank) bool { return o.finished() && len(o.arrived) > 0 }) > 0:
		return true
	}
	// Without a record of the calls that a rank made, it is certain only if nobody else is awaited.
	return len(missing) > 0 && w.count(missing, func(o *rank) bool { return o.finished() || o.ending != "" && !o.heard }) == len(missing)
}

// explainDeadlock finds the culprits among ranks that all wait.
func (w *Watch) explainDeadlock(d *Diagnosis, waiters []int) {
	raised := slices.DeleteFunc(slices.Clone(waiters), func(i int) bool { return w.ranks[i].last.Handling == nil || w.ranks[i].echo })
	if 0 < len(raised) && len(raised) < len(waiters) {
		d.Culprits, d.fault, d.raised = raised, "raised an exception, and then waited for the others", true
		d.Fix = "mend that exception; a finally or except block must not wait for other ranks, since they may never come to it"
		return
	}
	if d.Culprits = w.cycle(waiters, d.awaiting); len(d.Culprits) > 0 {
		d.fault = "made sends or receives that wait for each other in a cycle"
		d.Fix = "let one rank receive while its peer sends, or use batch_isend_irecv"
		return
	}
	if paired := slices.DeleteFunc(slices.Clone(waiters), func(i int) bool { return !w.pairedUp(i, d.awaiting[i]) }); len(paired) > 0 {
		d.Culprits, d.fault = paired, "made sends and receives that pair up, but do not finish"
		d.Fix = "check that each send and its receive have the same tag and size; if so, look at the link between these ranks"
		return
	}
	d.Culprits, d.fault = w.oddOnes(waiters, slices.Concat(slices.Collect(maps.Values(d.awaiting))...))
	switch {
	case len(d.Culprits) == 0:
	case w.count(waiters, func(r *rank) bool { c, _ := r.waitsIn(); return c.Call == newGroup }) > 0:
		d.Fix = "every rank must call new_group for every group, in the same order, even if it is not a member"
	default:
		d.Fix = "every rank must make the same collective calls, so look for one under a condition such as if rank == 0"
	}
}

// missing returns the members of the group that a rank waits in, and those that it waits for.
func (w *Watch) missing(i int) (members, missing []int, waits bool) {
	r := &w.ranks[i]
	c, waits := r.waitsIn()
	members = w.groups[c.Group]
	switch {
	case r.echo: // its call has failed, and may have been in any group
		for _, group := range slices.Sorted(maps.Keys(r.arrived)) {
			missing = append(missing, w.behind(group, r.arrived[group])...)
		}
		if len(r.arrived) == 0 {
			missing = w.where(func(o *rank) bool { return !o.echo && !o.last.Joined && len(o.last.Pending) == 0 })
		}
		return missing, missing, true
	case !waits || r.ending != "":
		return nil, nil, false
	case c.Members != nil && c.Call != newGroup:
		return c.Members, w.absent(c), true
	case len(w.absent(c)) > 0: // under NCCL, new_group can also wait for ranks that are not members
		return w.all, w.absent(c), true
	case members == nil:
		return w.all, w.where(func(o *rank) bool { return !o.waits() }), true
	case !c.P2P:
		return members, w.behind(c.Group, c.Seq), true
	case w.peerOf(c) >= 0:
		return members, []int{w.peerOf(c)}, true
	}
	return members, slices.DeleteFunc(slices.Clone(members), func(other int) bool { return other == i }), true
}

// absent returns the members of a call that no recorder has seen who are not in that call.
func (w *Watch) absent(c call) []int {
	return slices.DeleteFunc(slices.Clone(c.Members), func(i int) bool {
		theirs, _ := w.ranks[i].waitsIn()
		return w.ranks[i].waits() && theirs.Call == c.Call && theirs.Seq == c.Seq
	})
}

// behind returns the members that have not arrived at a collective, or cannot do their part.
func (w *Watch) behind(group string, seq int64) []int {
	return slices.DeleteFunc(slices.Clone(w.groups[group]), func(i int) bool {
		return w.ranks[i].arrived[group] >= seq && !w.ranks[i].silent()
	})
}

func (w *Watch) where(holds func(*rank) bool) []int {
	return slices.DeleteFunc(slices.Clone(w.all), func(i int) bool { return !holds(&w.ranks[i]) })
}

func (w *Watch) count(ranks []int, holds func(*rank) bool) (n int) {
	for _, i := range ranks {
		if holds(&w.ranks[i]) {
			n++
		}
	}
	return n
}

// oddOnes sorts ranks that all wait by their call, or else by their line. It returns the fewest
// that are alike and how they differ. If none are fewest, it returns those that alone are both
// awaited in one group and at odds with a member of another, or else all.
func (w *Watch) oddOnes(ranks, awaited []int) (odd []int, fault string) {
	byCall := func(r *rank) string {
		c, _ := r.waitsIn()
		return fmt.Sprint(c.Group, c.Seq, c.Call, c.Arguments, c.Members)
	}
	for _, key := range []func(*rank) string{byCall, (*rank).where} {
		alike := map[string][]int{}
		for _, i := range ranks {
			if r := &w.ranks[i]; !r.echo {
				alike[key(r)] = append(alike[key(r)], i)
			}
		}
		if len(alike) < 2 {
			continue
		}
		kinds := slices.SortedFunc(maps.Values(alike), func(a, b []int) int { return cmp.Or(len(a)-len(b), b[0]-a[0]) })
		fewest, most := kinds[0], kinds[len(kinds)-1]
		theirs, _ := w.ranks[fewest[0]].waitsIn()
		usual, _ := w.ranks[most[0]].waitsIn()
		missed := slices.DeleteFunc(slices.Clone(kinds), func(some []int) bool {
			return !slices.Contains(awaited, some[0]) || !w.atOdds(some[0], kinds)
		})
		switch {
		case len(fewest) == len(most) && len(missed) == 1:
			fewest = missed[0]
		case len(fewest) == len(most):
			return slices.Concat(kinds...), "made different calls"
		case theirs.Group == usual.Group && theirs.Seq > usual.Seq && !theirs.P2P && theirs.Group != "":
			return fewest, "made a call that the others did not, before the one below"
		}
		return fewest, "made a different call"
	}
	return nil, ""
}

// atOdds reports whether ranks of another kind are at the same call of the same group as this one.
func (w *Watch) atOdds(i int, kinds [][]int) bool {
	own, _ := w.ranks[i].waitsIn()
	return slices.ContainsFunc(kinds, func(some []int) bool {
		theirs, _ := w.ranks[some[0]].waitsIn()
		return some[0] != i && theirs.Group == own.Group && theirs.Seq == own.Seq
	})
}
