package launch

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/cluster"
)

// A world is the numbering of one attempt's ranks.
type world struct {
	ranks       []*rank // those of this launcher
	size, nodes int
	roleSizes   map[string]int

	attempt    int
	masterAddr string
	masterPort int
}

// A place is a rank's position in its world.
type place struct {
	worker                  *cluster.Worker
	role                    *Role
	global, local, roleRank int
	node, nodeSize          int
	gpus                    []string // those that it sees
}

// number makes a world of each node's workers.
func (l *launcher) number(attempt int, nodes [][]*cluster.Worker) *world {
	w := &world{attempt: attempt, roleSizes: map[string]int{}}
	for _, workers := range nodes {
		// While each rank has one GPU to itself, they all see these, so that LOCAL_RANK is the
		// device's index and NCCL can use its fast paths. Any other rank sees only its own.
		var shared []string
		for _, worker := range workers {
			if l.role(worker.Role).Resources.GPUs != 1 || slices.ContainsFunc(worker.GPUs, isMIG) {
				break
			}
			shared = append(shared, worker.GPUs...)
		}
		for i, worker := range workers {
			p := place{worker, l.role(worker.Role), w.size, i, w.roleSizes[worker.Role], w.nodes, len(workers), worker.GPUs}
			if i < len(shared) {
				p.gpus = shared
			}
			w.ranks = append(w.ranks, newRank(p))
			w.size++
			w.roleSizes[worker.Role]++
		}
		w.nodes++
	}
	return w
}

// isMIG recognises a part of a GPU, of which a process can use only one.
func isMIG(id string) bool { return strings.HasPrefix(id, "MIG-") }

// label is the short name before each of a rank's lines.
func (p place) label() string {
	if p.role.Name == "" {
		return strconv.Itoa(p.global)
	}
	return fmt.Sprintf("%s %d", p.role.Name, p.roleRank)
}

func (p place) String() string {
	if p.role.Name == "" {
		return fmt.Sprintf("rank %d on %s", p.global, p.worker.Node.Name)
	}
	return fmt.Sprintf("rank %d (%s) on %s", p.global, p.label(), p.worker.Node.Name)
}
