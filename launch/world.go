package launch

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/cluster"
)

// A world is the ranks of one attempt, with their numbers and the address at which they meet.
type world struct {
	ranks     []*rank // by global rank
	nodeCount int
	roleSizes map[string]int // the number of ranks, by the role's name

	attempt    int // counted from 0
	masterAddr string
	masterPort int
}

// A position says where a rank is in its world.
type position struct {
	worker *cluster.Worker
	role   Role

	globalRank  int // among all ranks
	localRank   int // among the ranks of its node
	roleRank    int // among the ranks of its role
	nodeRank    int // of its node, among the nodes
	ranksOnNode int
	visibleGPUs []string
}

// newWorld makes a rank for each worker. It takes one list of workers for each node.
func newWorld(job Job, attempt int, nodes [][]*cluster.Worker) *world {
	w := &world{attempt: attempt, nodeCount: len(nodes), roleSizes: map[string]int{}}
	for nodeRank, workers := range nodes {
		shared := sharedGPUs(job, workers)
		for localRank, worker := range workers {
			p := position{
				worker:      worker,
				role:        job.role(worker.Role),
				globalRank:  len(w.ranks),
				localRank:   localRank,
				roleRank:    w.roleSizes[worker.Role],
				nodeRank:    nodeRank,
				ranksOnNode: len(workers),
				visibleGPUs: worker.GPUs,
			}
			if localRank < len(shared) {
				p.visibleGPUs = shared
			}
			w.ranks = append(w.ranks, newRank(p))
			w.roleSizes[worker.Role]++
		}
	}
	return w
}

// sharedGPUs returns the GPUs of a node's first ranks, up to the first rank that does not have exactly
// one whole GPU. Each of those ranks sees all of these GPUs, so that its LOCAL_RANK is the index of
// its own device and NCCL can use its fast paths. Every later rank sees only its own GPUs.
func sharedGPUs(job Job, workers []*cluster.Worker) (gpus []string) {
	for _, worker := range workers {
		if job.role(worker.Role).Resources.GPUs != 1 || slices.ContainsFunc(worker.GPUs, isMIG) {
			break
		}
		gpus = append(gpus, worker.GPUs...)
	}
	return gpus
}

// isMIG reports whether an id names a partition of a GPU. A process can use only one such partition.
func isMIG(id string) bool { return strings.HasPrefix(id, "MIG-") }

// label returns the short name that is printed before each line of the rank's output.
func (p position) label() string {
	if p.role.Name == "" {
		return strconv.Itoa(p.globalRank)
	}
	return fmt.Sprintf("%s %d", p.role.Name, p.roleRank)
}

func (p position) String() string {
	if p.role.Name == "" {
		return fmt.Sprintf("rank %d on %s", p.globalRank, p.worker.Node.Name)
	}
	return fmt.Sprintf("rank %d (%s) on %s", p.globalRank, p.label(), p.worker.Node.Name)
}
