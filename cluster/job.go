package cluster

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/cluster/internal/agent"
	"github.com/lockstep/lockstep/internal/hint"
)

// releaseTimeout bounds how long Close waits for the engine.
const releaseTimeout = time.Minute

// A Job is a set of workers that were started together. It is safe for concurrent use.
type Job struct {
	Workers []*Worker

	client     *http.Client // reaches each link's URL
	links      []*link      // one for each node
	allocation *Allocation
	closing    sync.Once
	err        error
}

// Close kills all that runs on the job's workers and gives their resources back.
// Calls that are in flight fail with [ErrClosed].
func (j *Job) Close() error {
	j.closing.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
		defer cancel()
		var wg sync.WaitGroup
		for _, l := range j.links {
			wg.Go(func() { l.close(ctx) })
		}
		wg.Wait()
		j.err = j.allocation.Release(ctx)
	})
	return j.err
}

// Cancelled says why the cluster has ended the job, by a user's wish or at a limit, or returns nil.
func (j *Job) Cancelled(ctx context.Context) error {
	if j.allocation.Cancelled == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	return j.allocation.Cancelled(ctx)
}

func (j *Job) add(l *link, role string, index int) *Worker {
	w := &Worker{Role: role, Index: index, Node: l.node, Host: l.greeting.Host, link: l, number: len(j.Workers)}
	j.Workers = append(j.Workers, w)
	return w
}

// attach connects to the agents, and introduces them to each other.
func (j *Job) attach(ctx context.Context, id *agent.Identity, agents []Agent, lostAfter time.Duration) error {
	var peers agent.Peers
	byAddress := map[string]*link{}
	j.client = agent.NewClient(id, func(ctx context.Context, _, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, lostAfter)
		defer cancel()
		return byAddress[address].dial(ctx, address)
	}, lostAfter)

	for _, a := range agents {
		greeting, err := agent.ParseGreeting(a.Greeting)
		if err != nil {
			return hint.With(&LostError{a.Node.Name, err}, "the program that is shipped must be a build of this one, and call cluster.Init before it prints")
		}
		address := net.JoinHostPort(a.Node.Address, strconv.Itoa(greeting.Port))
		l := newLink(a, greeting, agent.Endpoint{Client: j.client, URL: "https://" + address})
		j.links, byAddress[address], peers = append(j.links, l), l, append(peers, greeting.Key)
	}
	id.Trust(peers...)

	g, ctx := errgroup.WithContext(ctx)
	for _, l := range j.links {
		g.Go(func() error { return l.attach(ctx, peers) })
	}
	err := g.Wait()
	if _, lost := errors.AsType[*LostError](err); lost {
		return hint.With(err, "the driver and the nodes must be able to reach each node's address on any TCP port")
	}
	return err
}
