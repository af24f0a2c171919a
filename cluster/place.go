package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// ErrNeverFits is wrapped by the error for a request that an idle cluster could not hold.
var ErrNeverFits = errors.New("the request can never fit")

// A share is the workers that are to be on one node.
type share struct {
	node  Node // that it was planned for
	room  Resources
	used  Resources
	gpus  []float64 // how much of each GPU is taken
	seats []seat
}

// A seat is a worker's place in a share.
type seat struct {
	role int
	gpus []int // indices into the share's
}

// with returns the share with one more worker, if it has room for it. Fractions of a GPU go to
// the first that can take them, since no worker can use halves of two.
func (s share) with(role int, need Resources) (share, bool) {
	s.gpus = slices.Clone(s.gpus)
	taken := seat{role: role}
	for left := need.GPUs; left > 0 && float64(len(s.gpus)) <= math.Ceil(s.room.GPUs); left-- {
		part := min(left, 1)
		i := slices.IndexFunc(s.gpus, func(used float64) bool { return used+part <= 1+tolerance })
		if i < 0 {
			i, s.gpus = len(s.gpus), append(s.gpus, 0)
		}
		s.gpus[i], taken.gpus = s.gpus[i]+part, append(taken.gpus, i)
	}
	s.used, s.seats = s.used.plus(need, 1), append(s.seats, taken)
	return s, s.room.covers(s.bundle())
}

// bundle returns what the engine must reserve for the share.
func (s share) bundle() Resources {
	r := s.used.rounded()
	if r.GPUs = min(r.GPUs, 1); len(s.gpus) > 1 {
		r.GPUs = float64(len(s.gpus))
	}
	return r
}

// place divides a request's workers into shares, each for a node of its own. It tries what is
// free first, so that the job need not wait, and then what the nodes have in all. The engine
// chooses the nodes themselves, unless one is named.
func place(r Request, nodes []Node) (shares []share, pinned string, err error) {
	if r.Node != "" {
		node, err := findNode(nodes, r.Node)
		if err != nil {
			return nil, "", err
		}
		nodes, pinned = []Node{node}, node.Name
	}
	for _, room := range []func(Node) Resources{
		func(n Node) Resources { return n.Free },
		func(n Node) Resources { return n.Total },
	} {
		shares = make([]share, len(nodes))
		for i, node := range nodes {
			shares[i] = share{node: node, room: room(node)}
		}
		if seatRequest(r, shares) {
			return slices.DeleteFunc(shares, func(s share) bool { return len(s.seats) == 0 }), pinned, nil
		}
	}
	return nil, "", hint.With(fmt.Errorf("%w: %s", ErrNeverFits, shortfall(r, nodes)),
		"ask for less, or add nodes; 'lockstep nodes' lists what they have")
}

// A party is the indices of roles that are placed as one, the most demanding first.
type party struct {
	roles     []int
	placement Placement
}

// parties lists those that need a whole node to agree before those that can fill the gaps.
func parties(r Request) []party {
	all := make([]party, len(r.Groups)+1)
	for i, group := range r.Groups {
		all[i].placement = group.Placement
	}
	all[len(r.Groups)].placement = r.Placement
	for _, role := range mostDemandingFirst(r.Roles) {
		i := slices.IndexFunc(r.Groups, func(g Group) bool { return slices.Contains(g.Roles, r.Roles[role].Name) })
		if i < 0 {
			i = len(r.Groups)
		}
		all[i].roles = append(all[i].roles, role)
	}
	urgency := map[Placement]int{Together: 0, Spread: 1, Packed: 2}
	slices.SortStableFunc(all, func(a, b party) int { return urgency[a.placement] - urgency[b.placement] })
	return all
}

// seatRequest adds all of a request's workers to shares, and reports whether they fit.
func seatRequest(r Request, shares []share) bool {
	for _, p := range parties(r) {
		left := max(r.Nodes, 1)
		for i := 0; p.placement != Spread && left > 0 && i < len(shares); i++ {
			if trial := []share{shares[i]}; seatParty(r, p, trial) {
				shares[i] = trial[0]
				left--
			}
		}
		if left > 0 && (p.placement == Together || !seatParty(r, p, shares)) {
			return false
		}
	}
	return true
}

// seatParty gives each worker the first seat that it fits or, to spread them, the loneliest.
func seatParty(r Request, p party, shares []share) bool {
	for _, role := range p.roles {
		fellows := make([]int, len(shares))
		lonelier := func(i, j int) bool {
			return cmp.Or(fellows[i]-fellows[j], len(shares[i].seats)-len(shares[j].seats)) < 0
		}
		for range r.Roles[role].Count {
			best, grown := -1, share{}
			for i, s := range shares {
				if best >= 0 && (p.placement != Spread || !lonelier(i, best)) {
					continue
				}
				if next, ok := s.with(role, r.Roles[role].Resources); ok {
					best, grown = i, next
				}
			}
			if best < 0 {
				return false
			}
			shares[best] = grown
			fellows[best]++
		}
	}
	return true
}

// mostDemandingFirst orders roles by what is scarcest: custom resources, then GPUs, then CPUs.
func mostDemandingFirst(roles []Role) []int {
	order := make([]int, len(roles))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int {
		a, b := roles[i].Resources, roles[j].Resources
		return cmp.Or(len(b.Custom)-len(a.Custom), cmp.Compare(b.GPUs, a.GPUs), cmp.Compare(b.CPUs, a.CPUs))
	})
	return order
}

// shortfall says why a request does not fit.
func shortfall(r Request, nodes []Node) string {
	var need, have Resources
	for _, node := range nodes {
		have = have.plus(node.Total, 1)
	}
	most := func(name string) (amount float64) {
		for _, node := range nodes {
			amount = max(amount, node.Total.amount(name))
		}
		return amount
	}
	where := "no node has more than"
	if len(nodes) == 1 {
		where = nodes[0].Name + " has"
	}
	for _, role := range r.Roles {
		need = need.plus(role.Resources, float64(role.Count))
		for name, amount := range role.Resources.all {
			if amount > most(name)+tolerance {
				return fmt.Sprintf("each %s needs %s, and %s %s", roleName(role.Name), quantity(amount, name), where, quantity(most(name), name))
			}
		}
	}
	for _, p := range parties(r) {
		var together Resources
		for _, role := range p.roles {
			together = together.plus(r.Roles[role].Resources, float64(r.Roles[role].Count))
		}
		for name, amount := range together.all {
			if (p.placement == Together || len(nodes) == 1) && amount > most(name)+tolerance {
				return fmt.Sprintf("it needs %s on one node, and %s %s", quantity(amount, name), where, quantity(most(name), name))
			}
		}
	}
	if able := slices.DeleteFunc(slices.Clone(nodes), func(n Node) bool { return !n.Total.covers(need) }); r.Nodes > max(len(able), 1) {
		return fmt.Sprintf("it needs %d nodes with %v each, and the cluster has %d", r.Nodes, need, len(able))
	}
	for name, amount := range need.all {
		if amount > have.amount(name)+tolerance {
			return fmt.Sprintf("it needs %s, and the %d nodes have %s", quantity(amount, name), len(nodes), quantity(have.amount(name), name))
		}
	}
	return fmt.Sprintf("it needs %v, and the workers do not divide among the nodes and GPUs that have them", need)
}

// findNode returns the node with a name or address, or the one that [ThisNode] stands for.
func findNode(nodes []Node, name string) (Node, error) {
	var names []string
	for _, node := range nodes {
		if node.is(name) {
			return node, nil
		}
		names = append(names, node.Name)
	}
	err := fmt.Errorf("there is no live node named %q", name)
	if name == ThisNode {
		err = errors.New("this machine is not one of the nodes")
	}
	if len(names) > 10 {
		names = append(names[:10], "...")
	}
	return Node{}, hint.With(err, "choose from %s", strings.Join(names, ", "))
}

func (n Node) is(name string) bool {
	return name == n.Name || name == n.Address || name == ThisNode && n.Here
}
