package waiting

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// A Diagnosis says why a rank waits.
type Diagnosis struct {
	// Culprits are the sources of the wait or, if all wait, those that differ from the rest.
	// There are none if all are in the same call.
	Culprits []int
	// Silent lists the culprits that should be sent SIGURG for their stacks.
	Silent []int
	// Hopeless says that a collective lacks a rank that has exited.
	Hopeless bool
	// Mismatch says that all ranks wait, but not in the same call.
	Mismatch bool

	fault    string // of the culprits, as in "not arrived"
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

	switch finished := w.count(d.Culprits, func(r *rank) bool { return r.ending != "" && r.last.Final }); {
	case finished == len(d.Culprits) && finished > len(waiters) && len(waiters) > 0:
		d.Culprits, d.fault, d.Hopeless = waiters, "gone on after the others finished", true
	case len(d.Culprits) > 0:
		c, _ := w.ranks[start].waitsIn()
		d.Hopeless = !c.P2P && w.count(d.awaiting[start], func(r *rank) bool { return r.ending != "" && (r.last.Final || !r.heard) }) > 0
	default:
		d.Culprits, d.fault = w.oddOnes(waiters, slices.Concat(slices.Collect(maps.Values(d.awaiting))...))
		d.Mismatch = len(d.Culprits) > 0
	}
	for _, i := range d.Culprits {
		if w.ranks[i].silent() {
			d.Silent, w.ranks[i].dump = append(d.Silent, i), nil
		}
	}
	return d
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
			missing = w.where(func(o *rank) bool { return !o.echo && !o.last.Joined && o.blocked == 0 })
		}
		return missing, missing, true
	case !waits || r.ending != "":
		return nil, nil, false
	case members == nil:
		return w.all, w.where(func(o *rank) bool {
			_, alsoWaits := o.waitsIn()
			return !alsoWaits || o.ending != ""
		}), true
	case !c.P2P:
		return members, w.behind(c.Group, c.Seq), true
	case 0 <= c.Peer && c.Peer < len(members):
		return members, members[c.Peer : c.Peer+1], true
	}
	return members, slices.DeleteFunc(slices.Clone(members), func(other int) bool { return other == i }), true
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
		return fmt.Sprint(c.Group, c.Seq, c.Call, c.Sizes)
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
		case theirs.Group == usual.Group && theirs.Seq > usual.Seq && !theirs.P2P:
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
