package launch

import (
	"context"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/cluster"
)

type described struct {
	cluster.Engine
	traits cluster.Traits
}

func (d described) Traits() cluster.Traits { return d.traits }

func (described) Nodes(context.Context) ([]cluster.Node, error) {
	return []cluster.Node{{Total: cluster.Resources{CPUs: 64}}, {Total: cluster.Resources{CPUs: 32, GPUs: 4}}}, nil
}

func TestAScriptIsSizedByTheEnginesTraits(t *testing.T) {
	for _, c := range []struct {
		script     Script
		traits     cluster.Traits
		count      int
		cpus, gpus float64
	}{
		{Script{NprocPerNode: "2"}, cluster.Traits{}, 2, 1, 1},
		{Script{NprocPerNode: "2"}, cluster.Traits{OneMachine: true}, 2, 1, 0},
		{Script{NprocPerNode: "gpu"}, cluster.Traits{Confines: true}, 4, 8, 1},
		{Script{NprocPerNode: "auto", GPUsPerProc: new(0.4)}, cluster.Traits{}, 8, 1, 0.4},
		{Script{NprocPerNode: "cpu", CPUsPerProc: new(4.0)}, cluster.Traits{Confines: true}, 8, 4, 0},
	} {
		job, err := c.script.Job(t.Context(), described{traits: c.traits})
		if err != nil {
			t.Fatal(err)
		}
		if r := job.Roles[0]; r.Count != c.count || r.Resources.CPUs != c.cpus || r.Resources.GPUs != c.gpus {
			t.Errorf("%q with %+v: got %d ranks of %v", c.script.NprocPerNode, c.traits, r.Count, r.Resources)
		}
	}
}

type withoutGPUs struct {
	cluster.Engine
	outlook cluster.Outlook
}

func (withoutGPUs) Nodes(context.Context) ([]cluster.Node, error) {
	return []cluster.Node{{Total: cluster.Resources{CPUs: 64}}}, nil
}

func (e withoutGPUs) Outlook(context.Context) (cluster.Outlook, error) { return e.outlook, nil }

func TestMissingGPUsDoNotMakeACPUJob(t *testing.T) {
	job, err := Script{NprocPerNode: "4", Nodes: 2, MinNodes: 2}.Job(t.Context(), described{})
	if err != nil || job.Roles[0].Resources.GPUs != 1 {
		t.Errorf("with one GPU node of two, got %+v, %v", job.Roles, err)
	}
	for _, outlook := range []cluster.Outlook{{AbsentGPUs: true}, {Autoscales: true}} {
		engine := withoutGPUs{outlook: outlook}
		if _, err := (Script{NprocPerNode: "4"}).Job(t.Context(), engine); err == nil {
			t.Errorf("%+v: got no error", outlook)
		}
		if _, err := (Script{NprocPerNode: "4", GPUsPerProc: new(0.0)}).Job(t.Context(), engine); err != nil {
			t.Errorf("%+v, and no GPU wanted: %v", outlook, err)
		}
	}
}

func TestOnlyTheScriptsPathBecomesRelative(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	got := withRelativeScript([]string{"python", dir + "/a/train.py", dir + "/out"})
	if want := []string{"python", "./a/train.py", dir + "/out"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
