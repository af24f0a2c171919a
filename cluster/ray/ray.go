// Package ray runs workers on a Ray cluster, of which it needs only the dashboard's port.
//
// An allocation is one Ray job. Its entry point, the shim, reserves the bundles and starts an
// agent in each, while the driver stays in the caller's process:
//
//	driver ──── directly, if it can reach the node ────────────▶ agent
//	   │                                                           ▲
//	   ├── package uploads ──▶ Ray's key-value store ──▶ shim ─────┘
//	   └◀─ log downloads ───── the head's log directory ◀────┘
//
// The link is that pair of one-way channels, the only ones between a client and a job that the
// dashboard offers. It carries frames: first the claim and its answer, and then, for a driver
// that cannot reach the nodes, the tunnel, which holds a stream for each connection to an agent.
package ray

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// Engine allocates from a Ray cluster. Its zero value is configured as Ray's own client is.
type Engine struct {
	// Address is the dashboard's URL, such as http://head:8265. It defaults to
	// RAY_API_SERVER_ADDRESS, and then to RAY_ADDRESS.
	Address string

	// Token is sent if the dashboard asks for one. It defaults to RAY_AUTH_TOKEN, then to the
	// file that RAY_AUTH_TOKEN_PATH names, and then to the file ~/.ray/auth_token.
	Token string

	// Binary is the path of a build of this program that the nodes can run. It defaults to the
	// running program.
	Binary string

	// Folder, if it is set, is shipped to the nodes, and commands start in their copy. It leaves
	// out what .gitignore does. It is read once, so that all of the engine's jobs run the same code.
	Folder string

	reading  sync.Once
	snapshot *snapshot
	unread   error
}

var _ interface {
	cluster.Engine
	cluster.Shipper
	cluster.Detacher
} = (*Engine)(nil)

const nodesHint = "'lockstep nodes' lists the nodes and their resources"

// directTimeout is how long a node has to answer before the driver takes the tunnel instead.
const directTimeout = 500 * time.Millisecond

// Nodes lists the live nodes, the head first.
func (e *Engine) Nodes(ctx context.Context) ([]cluster.Node, error) {
	d, err := connect(ctx, e.Address, e.Token)
	if err != nil {
		return nil, err
	}
	members, err := d.members(ctx)
	if err != nil {
		return nil, err
	}
	nodes := make([]cluster.Node, len(members))
	for i, m := range members {
		nodes[i] = m.Node
	}
	return nodes, nil
}

// Allocate submits a job that holds the claim's bundles until its agents have exited.
func (e *Engine) Allocate(ctx context.Context, claim cluster.Claim) (*cluster.Allocation, error) {
	d, err := connect(ctx, e.Address, e.Token)
	if err != nil {
		return nil, err
	}
	members, err := d.members(ctx)
	if err != nil {
		return nil, err
	}
	outlook, _ := d.outlook(ctx) // without one, a claim that no node fits fails at once
	request, err := encodeClaim(claim, members, outlook.Autoscales)
	if err != nil {
		return nil, err
	}
	if e.Folder != "" {
		if e.reading.Do(func() { e.snapshot, e.unread = newSnapshot(e.Folder, nil) }); e.unread != nil {
			return nil, e.unread
		}
	}
	env, err := d.environment(ctx, e.Binary, e.snapshot)
	if err != nil {
		return nil, err
	}

	j := newJob(d, "lockstep-")
	t := newTunnel(newLink(j))
	release := func(ctx context.Context) error {
		t.close()
		if err := j.stop(ctx); err != nil {
			return err
		}
		return t.link.sweep(ctx)
	}
	var agents []cluster.Agent
	if err = j.start(ctx, env); err == nil {
		agents, err = negotiate(ctx, t, request, members, claim.Waiting)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		return nil, errors.Join(err, release(ctx))
	}
	return &cluster.Allocation{Agents: agents, Release: release, Cancelled: j.cancelled}, nil
}

// encodeClaim puts a claim in Ray's terms.
func encodeClaim(claim cluster.Claim, members roster, autoscales bool) ([]byte, error) {
	type bundle struct {
		Resources map[string]float64 `json:"resources"`
		Node      string             `json:"node"` // Ray's id, or "" for any
	}
	bundles := make([]bundle, len(claim.Bundles))
	for i, b := range claim.Bundles {
		bundles[i].Resources = toRay(b.Resources)
		if b.Node == "" {
			continue
		}
		m, ok := members.named(b.Node)
		if !ok {
			return nil, hint.With(fmt.Errorf("the Ray cluster has no live node %q", b.Node), nodesHint)
		}
		bundles[i].Node = m.Boot
	}
	return json.Marshal(map[string]any{"bundles": bundles, "args": claim.Args, "autoscales": autoscales})
}

// An answer is the shim's last word on a claim.
type answer struct {
	Agents []struct{ Node, Greeting string }

	Error string
	Node  string // on which the error arose, if on one
	Cause string // "binary", "size", or "" for any other
}

// negotiate sends the shim an encoded claim and waits for its agents.
func negotiate(ctx context.Context, t *tunnel, claim []byte, members roster, waiting func(string)) ([]cluster.Agent, error) {
	var a answer
	t.link.send(ctx, frame{kind: kindClaim, payload: claim})
	err := t.link.run(ctx, func(f frame) error {
		switch {
		case f.kind == kindWaiting && waiting != nil:
			waiting(string(f.payload))
		case f.kind == kindAnswer:
			if err := json.Unmarshal(f.payload, &a); err != nil {
				return fmt.Errorf("the answer of %v: %w", t.link.job, err)
			}
			return errHangUp
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if a.Error != "" {
		return nil, a.failure(members)
	}

	agents := make([]cluster.Agent, len(a.Agents))
	for i, agent := range a.Agents {
		m, ok := members.withID(agent.Node)
		if !ok { // It joined while the claim waited.
			if members, err = t.link.job.members(ctx); err != nil {
				return nil, err
			}
			if m, ok = members.withID(agent.Node); !ok {
				return nil, fmt.Errorf("lost Ray node %s while its agent started", agent.Node)
			}
		}
		dial := func(ctx context.Context, port int) (net.Conn, error) {
			direct := net.Dialer{Timeout: directTimeout}
			conn, err := direct.DialContext(ctx, "tcp", net.JoinHostPort(m.Address, strconv.Itoa(port)))
			if err == nil || ctx.Err() != nil {
				return conn, err
			}
			return t.dial(ctx, i, port)
		}
		agents[i] = cluster.Agent{Node: m.Node, Greeting: agent.Greeting, Dial: dial}
	}
	return agents, nil
}

func (a answer) failure(members roster) error {
	err := errors.New(a.Error)
	if m, ok := members.withID(a.Node); ok {
		err = fmt.Errorf("%s: %w", m.Name, err)
	}
	switch a.Cause {
	case "binary":
		return hint.With(err, binaryHint)
	case "size":
		return hint.With(fmt.Errorf("%w: %w", cluster.ErrNeverFits, err), nodesHint)
	}
	return err
}
