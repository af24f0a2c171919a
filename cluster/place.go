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
		empty := make([]share, len(nodes))
		for i, node := range nodes {
			empty[i].room = room(node)
		}
		for i := 0; r.Placement != Spread && shares == nil && i < len(empty); i++ {
			shares = seatAll(r, []share{empty[i]})
		}
		if shares == nil && r.Placement != Together {
			shares = seatAll(r, empty)
		}
		if shares != nil {
			return shares, pinned, nil
		}
	}
	return nil, "", hint.With(fmt.Errorf("%w: %s", ErrNeverFits, shortfall(r, nodes)),
		"ask for less, or add nodes; 'lockstep nodes' lists what they have")
}

// seatAll gives each worker a seat, the most demanding first, or returns nil.
func seatAll(r Request, shares []share) []share {
	for _, role := range mostDemandingFirst(r.Roles) {
		for range r.Roles[role].Count {
			best, grown := -1, share{}
			for i, s := range shares {
				if best >= 0 && (r.Placement != Spread || len(s.seats) >= len(shares[best].seats)) {
					continue
				}
				if next, ok := s.with(role, r.Roles[role].Resources); ok {
					best, grown = i, next
				}
			}
			if best < 0 {
				return nil
			}
			shares[best] = grown
		}
	}
	return slices.DeleteFunc(shares, func(s share) bool { return len(s.seats) == 0 })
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
	for name, amount := range need.all {
		if (r.Placement == Together || len(nodes) == 1) && amount > most(name)+tolerance {
			return fmt.Sprintf("it needs %s on one node, and %s %s", quantity(amount, name), where, quantity(most(name), name))
		} else if amount > have.amount(name)+tolerance {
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
