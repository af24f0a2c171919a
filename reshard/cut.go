package reshard

// A route is the parts that have the same holders and the same receivers.
type route struct {
	holders, receivers *set
	parts              []Part
	bytes              int64
}

// cut divides what the receivers need of each stack into parts, and sorts those into routes.
func cut(kinds []kind) (routes []*route) {
	sets, byEnds := newSets(), map[[2]*set]*route{}
	for i, k := range kinds {
		for box, claims := range parts(k.Tensor) {
			holders, receivers := ends(sets, claims)
			r := byEnds[[2]*set{holders, receivers}]
			if r == nil {
				r = &route{holders: holders, receivers: receivers}
				byEnds[[2]*set{holders, receivers}], routes = r, append(routes, r)
			}
			r.parts, r.bytes = append(r.parts, Part{i, box.stacked(k.count)}), r.bytes+k.bytesOf(box)
		}
	}
	return routes
}

// ends returns the ranks that hold a part with these claims, and those that receive it.
func ends(sets *sets, claims []*claim) (holders, receivers *set) {
	for _, c := range claims {
		if c.set == nil {
			c.set = sets.of(c.Ranks)
		}
		if c.holds {
			holders = sets.union(holders, c.set)
		} else {
			receivers = sets.union(receivers, c.set)
		}
	}
	return holders, receivers
}
