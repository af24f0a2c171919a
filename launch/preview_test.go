package launch_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch"
)

// A busyCluster lists its last node as taken until a time.
type busyCluster struct {
	fakeCluster
	until time.Time
}

func (r busyCluster) Nodes(ctx context.Context) ([]cluster.Node, error) {
	nodes, err := r.fakeCluster.Nodes(ctx)
	if time.Now().Before(r.until) {
		nodes[len(nodes)-1].Free = cluster.Resources{}
	}
	return nodes, err
}

func TestARangeOfNodesWaitsOnlyBrieflyForOneThatIsTaken(t *testing.T) {
	job := shell(1, "true")
	job.Roles[0].Resources.CPUs, job.MinNodes, job.Nodes = 1, 1, 4
	for busy, want := range map[time.Duration]int{0: 3, 5 * time.Second: 3, time.Minute: 2} {
		synctest.Test(t, func(t *testing.T) {
			seats, err := launch.Preview(t.Context(), busyCluster{make(fakeCluster, 3), time.Now().Add(busy)}, job)
			if err != nil || len(seats) != want {
				t.Errorf("with a node busy for %v: got %v, %v", busy, seats, err)
			}
		})
	}
}
