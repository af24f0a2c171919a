package reshard

import (
	"cmp"
	"slices"
)

// foldRatio is how many times as large as its guest a route must be to take it along.
const foldRatio = 64

// fold lets small routes ride along with large ones, and returns the routes that remain.
//
// Under tensor parallelism every receiver needs the norms. A chain through all of them would
// take a step from each for a few bytes, and tie all other chains together. It is cheaper to
// send the norms again to each set of replicas, in the buckets that go there anyway.
func fold(routes []*route, ranks int) (kept []*route) {
	leader := replicaLeaders(routes, ranks)
	type key struct{ holder, leader int }
	hosts := map[key][]*route{} // routes to one set of replicas, under the first rank at each end

	slices.SortStableFunc(routes, func(a, b *route) int { return cmp.Compare(b.bytes, a.bytes) })
	for _, r := range routes {
		var leaders []int
		var takers []*route
		for _, rank := range r.receivers.ranks {
			if leader[rank] == rank {
				leaders = append(leaders, rank)
			}
		}
		suits := func(host *route) bool { return host.bytes >= foldRatio*r.bytes && r.holders.hasAll(host.holders) }
		for _, rank := range leaders {
			for _, holder := range r.holders.ranks {
				candidates := hosts[key{holder, rank}]
				if i := slices.IndexFunc(candidates, suits); i >= 0 {
					takers = append(takers, candidates[i])
					break
				}
			}
		}
		if len(takers) == len(leaders) {
			for _, host := range takers {
				host.parts, host.bytes = append(host.parts, r.parts...), host.bytes+r.bytes
			}
			continue
		}
		kept = append(kept, r)
		if len(leaders) == 1 {
			k := key{r.holders.ranks[0], leaders[0]}
			hosts[k] = append(hosts[k], r)
		}
	}
	return kept
}

// replicaLeaders returns for each receiver the lowest rank that receives exactly what it does.
func replicaLeaders(routes []*route, ranks int) []int {
	// Ranks start in one class, and each set of receivers splits the classes that it meets.
	class, classes, seen := make([]int, ranks), 1, map[*set]bool{}
	for _, r := range routes {
		if seen[r.receivers] {
			continue
		}
		seen[r.receivers] = true
		split := map[int]int{}
		for _, rank := range r.receivers.ranks {
			if split[class[rank]] == 0 {
				split[class[rank]], classes = classes, classes+1
			}
			class[rank] = split[class[rank]]
		}
	}
	lowest, leader := make([]int, classes), make([]int, ranks)
	for rank, c := range slices.Backward(class) {
		lowest[c] = rank
	}
	for rank, c := range class {
		leader[rank] = lowest[c]
	}
	return leader
}
