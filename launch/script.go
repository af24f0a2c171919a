package launch

import (
	"cmp"
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Script is a job of one command, in torchrun's terms.
type Script struct {
	Role    string
	Command []string

	// NprocPerNode is a number of ranks, or "gpu", "cpu" or "auto" for as many as a node has.
	NprocPerNode string
	// GPUsPerProc and CPUsPerProc are what a rank reserves. If they are nil, the engine decides.
	GPUsPerProc, CPUsPerProc *float64

	Nodes, MinNodes int
}

// Job returns the job that runs the script. It chooses the number of ranks and their resources to suit the
// engine's nodes.
func (s Script) Job(ctx context.Context, engine cluster.Engine) (Job, error) {
	nodes, err := engine.Nodes(ctx)
	if err != nil {
		return Job{}, err
	}
	traits := cluster.TraitsOf(engine)
	role := Role{Name: s.Role, Command: s.Command}
	if _, ships := engine.(cluster.Shipper); ships {
		role.Command = withRelativeScript(role.Command)
	}
	node := typicalNode(nodes, s.MinNodes)
	if node.GPUs == 0 && s.NprocPerNode != "cpu" && (s.GPUsPerProc == nil || *s.GPUsPerProc > 0 && !isPositiveNumber(s.NprocPerNode)) {
		if err := checkClusterHasNoGPUs(ctx, engine); err != nil {
			return Job{}, err
		}
	}
	role.Count, role.Resources, err = s.ranksPerNode(node, traits)
	return Job{Roles: []Role{role}, Nodes: s.Nodes, MinNodes: s.MinNodes}, err
}

func isPositiveNumber(text string) bool {
	count, _ := strconv.Atoi(text)
	return count > 0
}

// checkClusterHasNoGPUs is called when no node has a GPU. It fails if that may be temporary, so that a job
// does not become a CPU job only because the GPU nodes are away.
func checkClusterHasNoGPUs(ctx context.Context, engine cluster.Engine) error {
	outlook, err := cluster.OutlookOf(ctx, engine)
	switch {
	case err != nil:
		return err
	case outlook.Autoscales:
		return hint.With(errors.New("no node has a GPU now, but the autoscaler may add some"),
			"to wait for them, give {GPUsPerProc=1} and a number for {NprocPerNode}; to run on CPUs, give {GPUsPerProc=0}")
	case outlook.AbsentGPUs:
		return hint.With(errors.New("all nodes that have GPUs are out of service"), "bring one back; or to run on CPUs, give {GPUsPerProc=0}")
	}
	return nil
}

// withRelativeScript makes the path of a command's script relative, if the script is inside the working
// directory. The command then works on nodes that have a copy of that directory under another path.
func withRelativeScript(command []string) []string {
	command = slices.Clone(command)
	here, _ := os.Getwd()
	for i, word := range command {
		if i == 0 && word == "python" {
			continue
		}
		if inside, err := filepath.Rel(here, word); err == nil && filepath.IsLocal(inside) {
			command[i] = "./" + inside
		}
		break
	}
	return command
}

// typicalNode takes the count largest nodes, and returns the resources that each of them has at least. If
// some of those nodes have GPUs, the nodes without GPUs are ignored.
func typicalNode(nodes []cluster.Node, count int) cluster.Resources {
	nodes = slices.SortedFunc(slices.Values(nodes), func(a, b cluster.Node) int {
		return cmp.Or(cmp.Compare(b.Total.GPUs, a.Total.GPUs), cmp.Compare(b.Total.CPUs, a.Total.CPUs))
	})
	least := cluster.Resources{CPUs: math.MaxInt32}
	for _, node := range nodes[:min(max(count, 1), len(nodes))] {
		if node.Total.GPUs == 0 && least.GPUs > 0 {
			break
		}
		least = cluster.Resources{CPUs: min(least.CPUs, node.Total.CPUs), GPUs: node.Total.GPUs}
	}
	return least
}

// ranksPerNode returns how many ranks a node runs, and the resources that each rank reserves. On a single
// machine, a rank reserves no GPU unless the script asks for that, as with torchrun.
func (s Script) ranksPerNode(node cluster.Resources, traits cluster.Traits) (count int, each cluster.Resources, err error) {
	each.CPUs = *cmp.Or(s.CPUsPerProc, new(1.0))
	if s.GPUsPerProc != nil {
		each.GPUs = *s.GPUsPerProc
	} else if (!traits.OneMachine || traits.OneGPUEach) && s.NprocPerNode != "cpu" {
		each.GPUs = min(math.Floor(node.GPUs), 1)
	}
	switch count, _ = strconv.Atoi(s.NprocPerNode); {
	case count > 0:
	case s.NprocPerNode == "gpu" && node.GPUs < 1:
		return 0, each, hint.With(hint.Errorf("{NprocPerNode=gpu} found no GPU"), "give a number, or auto; 'lockstep nodes' lists what an engine has")
	case s.NprocPerNode == "gpu" || s.NprocPerNode == "auto" && node.GPUs >= 1:
		if share := cmp.Or(each.GPUs, 1); share < 1 { // One rank's share cannot be split over two GPUs.
			count = int(node.GPUs) * int(1/share)
		} else {
			count = max(int(node.GPUs/share), 1)
		}
	case s.NprocPerNode == "cpu" || s.NprocPerNode == "auto":
		count = max(int(node.CPUs/cmp.Or(each.CPUs, 1)), 1)
	default:
		return 0, each, hint.With(errors.New("the number of ranks is not known"), "set {NprocPerNode} to a number from 1 up, gpu, cpu or auto")
	}
	if s.CPUsPerProc == nil && traits.Confines && node.GPUs > 0 {
		each.CPUs = max(math.Floor(node.CPUs*min(each.GPUs/node.GPUs, 1)), 1)
	}
	return count, each, nil
}
