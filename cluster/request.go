package cluster

import (
	"errors"
	"fmt"
	"time"
)

// maxWorkers bounds a request, far above what one job has.
const maxWorkers = 1 << 16

// A Request describes the workers of a job.
type Request struct {
	Roles     []Role
	Placement Placement
	// Groups give some roles a placement of their own. The others follow Placement.
	Groups []Group
	// Nodes, if it is above 1, repeats a request for [Together] on so many nodes.
	Nodes int
	// Node names the node for [Together], or is [ThisNode]. By default any one will do.
	Node string
	// ShareGPUs lets each worker see all of the job's GPUs on its node, as NCCL needs for its
	// fast paths. By default it sees its own.
	ShareGPUs bool

	Patience
}

// A Role is a kind of worker.
type Role struct {
	Name      string
	Count     int
	Resources Resources // of each
}

// A Group is roles that are placed as one.
type Group struct {
	Roles     []string
	Placement Placement
}

// A Placement says which workers share a node.
type Placement int

// The placements.
const (
	Packed   Placement = iota // on few nodes
	Together                  // all on one node
	Spread                    // each role as evenly as possible over all nodes that can hold one
)

// ThisNode stands for the node that the driver runs on.
const ThisNode = "."

// Patience says how long a job waits for resources, and for a node that has gone silent.
type Patience struct {
	// Timeout bounds the wait for resources and for agents to start. The default is 10 minutes.
	Timeout time.Duration
	// Waiting is called if the job has to wait for resources, with the engine's reason.
	Waiting func(reason string)
	// LostAfter is how long the driver or an agent may be silent before the other gives it up.
	// The default is 30 seconds. A process that dies is noticed at once.
	LostAfter time.Duration
}

func (r Request) validate() error {
	workers, names := 0, map[string]bool{}
	for _, role := range r.Roles {
		if err := role.Resources.validate(); err != nil {
			return fmt.Errorf("role %q: %w", role.Name, err)
		}
		if role.Count < 1 || role.Count > maxWorkers-workers {
			return fmt.Errorf("role %q: its count is %d, but must be at least 1, and a job has at most %d workers", role.Name, role.Count, maxWorkers)
		}
		if names[role.Name] {
			return fmt.Errorf("two roles are named %q", role.Name)
		}
		workers, names[role.Name] = workers+role.Count, true
	}
	for _, group := range r.Groups {
		if err := group.Placement.validate(); err != nil {
			return err
		}
		for _, name := range group.Roles {
			if !names[name] {
				return fmt.Errorf("a group names %q, which is no role or is in a group already", name)
			}
			delete(names, name)
		}
	}
	switch {
	case workers == 0:
		return errors.New("the request has no roles")
	case r.Node != "" && r.Placement != Together:
		return errors.New("a node can be named only for the placement Together")
	case r.Nodes < 0 || r.Nodes > maxWorkers/workers:
		return fmt.Errorf("it cannot be repeated on %d nodes: a job has from 1 to %d workers", r.Nodes, maxWorkers)
	case r.Nodes > 1 && (r.Placement != Together || r.Node != "" || r.Groups != nil):
		return errors.New("a request can be repeated only with the placement Together, no named node and no groups")
	}
	return r.Placement.validate()
}

func (p Placement) validate() error {
	if p < Packed || p > Spread {
		return fmt.Errorf("%d is not a placement", p)
	}
	return nil
}
