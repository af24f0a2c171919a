package cluster

import (
	"context"
	"errors"
	"net"
)

// An Engine allocates and connects. Placement, workers, commands and copies are built on
// these two methods, once for all engines.
type Engine interface {
	// Nodes lists the live nodes.
	Nodes(ctx context.Context) ([]Node, error)

	// Allocate reserves all bundles of a claim or none, and starts an agent in each. It waits
	// for resources until ctx ends. Once it has returned, ctx no longer matters.
	Allocate(ctx context.Context, claim Claim) (*Allocation, error)
}

// A Node is one machine.
type Node struct {
	Name    string    `json:"name"`    // unique among the live nodes; usually the host name
	Address string    `json:"address"` // at which other nodes reach it
	Head    bool      `json:"head"`    // Ray's head, or the first node of a Slurm allocation
	Here    bool      `json:"here"`    // this process runs on it
	Boot    string    `json:"-"`       // differs after the node has restarted, if the engine can tell
	Total   Resources `json:"total"`
	Free    Resources `json:"free"` // as far as the engine knows
}

// A Claim asks an engine for bundles, each on a node of its own.
type Claim struct {
	Bundles []Bundle

	// Args make this program, or the build of it that the engine ships, an agent. They hold
	// no secret. An agent prints one line, its greeting, and then runs until its driver is gone.
	Args []string

	// Waiting is called if the claim has to wait, with the engine's reason.
	Waiting func(reason string)
}

// A Bundle is what one agent holds on its node. The engine sets the agent's
// CUDA_VISIBLE_DEVICES to the bundle's GPUs, which are a whole number or less than one.
//
// A bundle without resources should start even on a node that is fully taken, and sees all
// the GPUs that the node's jobs may use.
type Bundle struct {
	Resources Resources
	Node      string // a name, or "" for any; the bundles of a claim all name one or none does
}

// An Allocation is a claim that was granted.
type Allocation struct {
	Agents []Agent // one for each bundle, in order

	// Release gives the resources back and returns once they are free. Agents that still run
	// are killed. If the driver dies instead, its agents exit, and that must free them too.
	Release func(ctx context.Context) error

	// Cancelled, if it is set, says why the cluster has ended the allocation, by a user's wish
	// or at a limit. It returns nil otherwise, and wraps [ErrCancelled].
	Cancelled func(ctx context.Context) error
}

// ErrCancelled is wrapped by the errors that tell of a job that the cluster has ended on purpose.
var ErrCancelled = errors.New("the job was ended from outside")

// An Agent is a started agent, not yet connected.
type Agent struct {
	Node     Node
	Greeting string

	// Dial connects the driver to the port on which the agent listens. If it is nil, the
	// driver dials the node's address. The connection need not be private.
	Dial func(ctx context.Context, port int) (net.Conn, error)
}
