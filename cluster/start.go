package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/cluster/internal/agent"
	"github.com/lockstep/lockstep/internal/hint"
)

var initialized atomic.Bool

// Init must be the first call of main, or of TestMain. On a node it turns the process into an
// agent and never returns. In the driver it returns at once.
func Init() {
	agent.Main(findFunction)
	initialized.Store(true)
}

// Start reserves and starts all the workers of a request, or none. The job lasts until it is
// closed or this process ends; ctx bounds only the start.
//
// Workers are numbered node by node, and on a node by role and then by GPU.
func Start(ctx context.Context, engine Engine, request Request) (*Job, error) {
	shares, pinned, err := plan(ctx, engine, request)
	if err != nil {
		return nil, err
	}
	bundles := make([]Bundle, len(shares))
	for i, s := range shares {
		bundles[i] = Bundle{s.bundle(), pinned}
	}
	job, err := allocate(ctx, engine, bundles, request.Patience)
	if err != nil {
		return nil, err
	}
	counts := make([]int, len(request.Roles))
	for i, s := range shares {
		if err := job.seat(job.links[i], s, request, counts); err != nil {
			return nil, errors.Join(err, job.Close())
		}
	}
	return job, nil
}

// A Seat is where a worker would be.
type Seat struct {
	Role string
	Node Node
}

// Preview says how [Start] would now divide a request among the nodes, in the order of its
// workers, and reserves nothing. The engine may choose other nodes that have the same room.
func Preview(ctx context.Context, engine Engine, request Request) ([]Seat, error) {
	shares, _, err := plan(ctx, engine, request)
	var seats []Seat
	for _, s := range shares {
		for _, seat := range s.seats {
			seats = append(seats, Seat{request.Roles[seat.role].Name, s.node})
		}
	}
	return seats, err
}

// plan places a request on the engine's live nodes, with each node's seats in order of role.
func plan(ctx context.Context, engine Engine, request Request) (shares []share, pinned string, err error) {
	if err := request.validate(); err != nil {
		return nil, "", err
	}
	nodes, err := engine.Nodes(ctx)
	if err != nil {
		return nil, "", err
	}
	shares, pinned, err = place(request, nodes)
	if errors.Is(err, ErrNeverFits) && request.Placement == Together && request.Node == "" && request.Groups == nil {
		if outlook, _ := OutlookOf(ctx, engine); outlook.Autoscales { // which must see the demand
			shares, pinned, err = place(request, nodesToCome(request))
		}
	}
	for _, s := range shares {
		slices.SortStableFunc(s.seats, func(a, b seat) int { return a.role - b.role })
	}
	return shares, pinned, err
}

// nodesToCome imagines nodes that are large enough for a request.
func nodesToCome(request Request) []Node {
	var room Resources
	for _, role := range request.Roles {
		each := role.Resources
		each.GPUs = math.Ceil(each.GPUs)
		room = room.plus(each, float64(role.Count))
	}
	return slices.Repeat([]Node{{Name: "(to come)", Total: room}}, max(request.Nodes, 1))
}

// seat adds the workers of one share. counts holds how many of each role there are so far.
func (j *Job) seat(l *link, s share, request Request, counts []int) error {
	ids := strings.FieldsFunc(l.greeting.GPUs, func(r rune) bool { return r == ',' })
	if len(ids) < len(s.gpus) {
		return fmt.Errorf("%s: the engine reserved %s, but set CUDA_VISIBLE_DEVICES to %q", l.node.Name, quantity(float64(len(s.gpus)), gpu), l.greeting.GPUs)
	}
	ids = ids[:len(s.gpus)]
	slices.SortFunc(ids, compareGPUs)
	reserved := !(Resources{}).covers(s.used)
	for _, seat := range s.seats {
		w := j.add(l, request.Roles[seat.role].Name, counts[seat.role])
		counts[seat.role]++
		for _, i := range seat.gpus {
			w.GPUs = append(w.GPUs, ids[i])
		}
		visible := w.GPUs
		if request.ShareGPUs {
			visible = ids
		}
		if reserved { // or else it sees all, as the engine's empty bundles do
			w.env = []string{"CUDA_VISIBLE_DEVICES=" + strings.Join(visible, ",")}
		}
	}
	return nil
}

// A Selection chooses nodes. Its zero value chooses all.
type Selection struct {
	Nodes       []string // names, addresses or [ThisNode]; by default all
	ExcludeHead bool

	Patience
}

// StartOnNodes starts one worker on each chosen node. These reserve nothing, so they start even
// while other jobs hold all the CPUs, and they see all the GPUs that the node's jobs may use.
func StartOnNodes(ctx context.Context, engine Engine, selection Selection) (*Job, error) {
	nodes, err := engine.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	named := map[string]bool{}
	for _, name := range selection.Nodes {
		node, err := findNode(nodes, name)
		if err != nil {
			return nil, err
		}
		named[node.Name] = true
	}
	var bundles []Bundle
	for _, node := range nodes {
		if (len(named) == 0 || named[node.Name]) && (!node.Head || !selection.ExcludeHead) {
			bundles = append(bundles, Bundle{Node: node.Name})
		}
	}
	if bundles == nil {
		return nil, hint.With(errors.New("no node is left to choose"), "leave out {ExcludeHead}; 'lockstep nodes' lists the nodes")
	}
	job, err := allocate(ctx, engine, bundles, selection.Patience)
	if err != nil {
		return nil, err
	}
	for i, l := range job.links {
		job.add(l, "", i).wholeNode = true
	}
	return job, nil
}

// allocate returns a job that is attached to an agent for each bundle, and has no workers yet.
func allocate(ctx context.Context, engine Engine, bundles []Bundle, p Patience) (*Job, error) {
	if !initialized.Load() {
		return nil, errors.New("cluster.Init was not called, so the nodes would run this program's main function")
	}
	timeout, lostAfter := cmp.Or(p.Timeout, 10*time.Minute), cmp.Or(p.LostAfter, 30*time.Second)
	id, err := agent.NewIdentity()
	if err != nil {
		return nil, err
	}

	var reason atomic.Value
	reason.Store("the agents did not start")
	waitCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	allocation, err := engine.Allocate(waitCtx, Claim{bundles, agent.Args(id.Key, lostAfter), func(why string) {
		if reason.Store(why); p.Waiting != nil {
			p.Waiting(why)
		}
	}})
	if err != nil && waitCtx.Err() != nil && ctx.Err() == nil {
		return nil, hint.With(fmt.Errorf("gave up after %v: %s: %w", timeout, reason.Load(), context.DeadlineExceeded),
			"raise {Timeout}, or try again when the cluster is less busy")
	} else if err != nil {
		return nil, err
	}

	job := &Job{allocation: allocation}
	if err := job.attach(ctx, id, allocation.Agents, lostAfter); err != nil {
		return nil, errors.Join(err, job.Close())
	}
	return job, nil
}
