package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
)

func role(name string, count int, cpus, gpus float64) cluster.Role {
	return cluster.Role{Name: name, Count: count, Resources: cluster.Resources{CPUs: cpus, GPUs: gpus}}
}

func ssd(amount float64) cluster.Role {
	return cluster.Role{Name: "cache", Count: 1, Resources: cluster.Resources{Custom: map[string]float64{"ssd": amount}}}
}

func visible(t *testing.T, w *cluster.Worker) string {
	t.Helper()
	return output(t, w, `echo "${CUDA_VISIBLE_DEVICES-unset}"`)
}

func (s *suite) testNodes(t *testing.T) {
	here := 0
	for i, n := range s.nodes {
		if n.Address == "" || n.Total.CPUs < 2 || n.Total.GPUs != 2 || (n.Total.Custom["ssd"] == 1) != (i == len(s.nodes)-1) {
			t.Errorf("node %d is %+v", i, n)
		}
		if n.Here {
			here++
		}
	}
	if (here == 1) == s.Outside {
		t.Errorf("this process is on %d nodes", here)
	}
}

func (s *suite) testNeverFits(t *testing.T) {
	for want, request := range map[string]cluster.Request{
		"each big needs 3 GPUs":                        {Roles: []cluster.Role{role("big", 1, 0, 3)}},
		"needs 3 GPUs on one node":                     {Roles: []cluster.Role{role("a", 1, 0, 2), role("b", 1, 0, 1)}, Placement: cluster.Together},
		"each cache needs 2 ssd":                       {Roles: []cluster.Role{ssd(2)}},
		fmt.Sprintf("needs %d GPUs", 2*len(s.nodes)+1): {Roles: []cluster.Role{role("a", 2*len(s.nodes)+1, 0, 1)}},
	} {
		_, err := cluster.Start(bounded(t), s.Engine, request)
		if wantError(t, err, want); !errors.Is(err, cluster.ErrNeverFits) {
			t.Errorf("%v is not ErrNeverFits", err)
		}
	}
}

func (s *suite) testTogether(t *testing.T) {
	roles := []cluster.Role{role("trainer", 2, 0.5, 1), role("logger", 1, 0.5, 0)}
	wheres := map[string]string{"": s.last().Name, s.nodes[len(s.nodes)/2].Name: s.nodes[len(s.nodes)/2].Name}
	if i := slices.IndexFunc(s.nodes, func(n cluster.Node) bool { return n.Here }); i >= 0 {
		wheres[cluster.ThisNode] = s.nodes[i].Name
	}
	for node, want := range wheres {
		request := cluster.Request{Roles: roles, Placement: cluster.Together, Node: node}
		if node == "" { // any node, but only one has the resource
			request.Roles = append(slices.Clone(roles), ssd(1))
		}
		job := s.start(t, request)
		if on, others := cluster.Colocated(job.Workers, want); len(on) < 3 || len(others) > 0 {
			t.Errorf("asked for node %q, got %v", node, job.Workers)
		}
		first, second, logger := job.Workers[0], job.Workers[1], job.Workers[2]
		if second.Role != "trainer" || second.Index != 1 || logger.Role != "logger" || logger.Index != 0 {
			t.Errorf("the workers are %v", job.Workers)
		}
		got := []string{visible(t, first), visible(t, second), visible(t, logger)}
		if want := slices.Concat(cluster.GPUsByNode(job.Workers)[want], []string{""}); len(want) != 3 || !slices.Equal(got, want) {
			t.Errorf("the workers see GPUs %q, want %q", got, want)
		}
		if err := job.Close(); err != nil {
			t.Error(err)
		}
	}
}

func (s *suite) testSpread(t *testing.T) {
	job := s.start(t, cluster.Request{
		Roles:     []cluster.Role{role("trainer", 2*len(s.nodes), 1, 1)},
		Placement: cluster.Spread,
		ShareGPUs: true,
	})
	gpus := cluster.GPUsByNode(job.Workers)
	if len(gpus) != len(s.nodes) {
		t.Fatalf("the workers are %v", job.Workers)
	}
	for i, w := range job.Workers {
		all := gpus[w.Node.Name]
		if w.Index != i || w.Node.Name != job.Workers[i&^1].Node.Name || len(all) != 2 || !slices.Equal(w.GPUs, all[i%2:][:1]) {
			t.Errorf("worker %d is %v with GPUs %v of %v", i, w, w.GPUs, all)
		}
		if got := visible(t, w); got != strings.Join(all, ",") {
			t.Errorf("%v sees GPUs %q of %v", w, got, all)
		}
		if host := output(t, w, "uname -n"); host != w.Host {
			t.Errorf("%v runs on %s, not %s", w, host, w.Host)
		}
	}
}

func (s *suite) testFractions(t *testing.T) {
	request := cluster.Request{Roles: []cluster.Role{role("", 2, 0, 0.25)}, Placement: cluster.Together, Node: s.last().Name}
	job := s.start(t, request)
	if a, b := visible(t, job.Workers[0]), visible(t, job.Workers[1]); a != b || a == "" || strings.Contains(a, ",") {
		t.Errorf("two quarters of a GPU are %q and %q", a, b)
	}
	if s.Fractions { // three halves fit on two GPUs only if jobs share one
		s.start(t, request)
		s.start(t, request)
	}
}

// testBusy fills the cluster. Commands for every node still run, and another job has to wait.
func (s *suite) testBusy(t *testing.T) {
	whole := role("hog", len(s.nodes), s.nodes[0].Total.CPUs, 2)
	hogs := s.start(t, cluster.Request{Roles: []cluster.Role{whole}})
	if !s.Queued {
		job := s.startOnNodes(t, cluster.Selection{})
		for i, w := range job.Workers {
			if w.Node.Name != s.nodes[i].Name || output(t, w, "echo up") != "up" {
				t.Errorf("worker %d is %v", i, w)
			}
		}
	}

	waiting := make(chan string, 100)
	request := cluster.Request{Roles: []cluster.Role{role("late", 1, 1, 1)}}
	request.Waiting = func(reason string) { waiting <- reason }
	request.Timeout = 2 * time.Second
	_, err := cluster.Start(bounded(t), s.Engine, request)
	if wantError(t, err, "gave up after 2s"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v is not a deadline's error", err)
	}

	waiting, request.Timeout = make(chan string, 100), 0
	go func(waiting <-chan string) {
		select {
		case <-waiting:
			_ = hogs.Close() // the cleanup reports its error
		case <-t.Context().Done():
		}
	}(waiting)
	request.Roles = []cluster.Role{whole} // fits only if the request that gave up holds nothing
	s.start(t, request)
}
