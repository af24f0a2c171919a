package cli

import (
	"slices"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/cluster/local"
	"github.com/lockstep/lockstep/cluster/ray"
	"github.com/lockstep/lockstep/cluster/slurm"
	"github.com/lockstep/lockstep/internal/hint"
)

// An engineKind is a value of --engine. All else about it is asked of the engine itself.
type engineKind struct {
	name      string
	flags     []string // those that not every engine takes
	variables []string // any of which shows that it is set up here
	build     func(engineFlags) cluster.Engine
}

// engines is the only place where the command knows them. The first is the default.
var engines = []engineKind{
	{"local", nil, nil, func(engineFlags) cluster.Engine { return &local.Engine{} }},
	{"ray", []string{"binary"}, []string{"RAY_ADDRESS"}, func(e engineFlags) cluster.Engine {
		return &ray.Engine{Binary: e.binary, Folder: e.directory}
	}},
	{"slurm", []string{"partition", "account", "time", "mem", "gpu-type", "salloc-option", "srun-option", "binary"}, []string{"SLURM_JOB_ID", "SLURM_CONF"}, func(e engineFlags) cluster.Engine {
		return &slurm.Engine{
			Partition: e.partition, Account: e.account, Time: e.time, Binary: e.binary,
			Memory: e.memory, GPUType: e.gpuType, SallocOptions: e.sallocOptions, SrunOptions: e.srunOptions,
		}
	}},
}

func findEngine(wanted func(engineKind) bool) (kind engineKind, found bool) {
	if i := slices.IndexFunc(engines, wanted); i >= 0 {
		return engines[i], true
	}
	return kind, false
}

// engineNames lists some engines, as in "ray or slurm".
func engineNames(wanted func(engineKind) bool) string {
	var names []string
	for _, kind := range engines {
		if wanted(kind) {
			names = append(names, kind.name)
		}
	}
	return hint.Either(names)
}

func anyEngine(engineKind) bool { return true }

func (k engineKind) detaches() bool {
	_, ok := k.build(engineFlags{}).(cluster.Detacher)
	return ok
}

func (k engineKind) requeues() bool {
	_, ok := k.build(engineFlags{}).(cluster.Requeuer)
	return ok
}

func (k engineKind) isCluster() bool { return !cluster.TraitsOf(k.build(engineFlags{})).OneMachine }
