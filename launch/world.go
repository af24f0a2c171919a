package launch

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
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

// number makes a world of the workers. A [Part] is counted as if the nodes before it were here.
func (l *launcher) number(attempt int) *world {
	w := &world{attempt: attempt, roleSizes: map[string]int{}}
	nodes := byNode(l.workers)
	if l.Part != nil {
		nodes = slices.Repeat(nodes, l.Part.Nodes)
	}
	for _, workers := range nodes {
		// While each rank has one GPU to itself, they all see these, so that LOCAL_RANK is the
		// device's index and NCCL can use its fast paths. Any other rank sees only its own.
		var shared []string
		for _, worker := range workers {
			if l.role(worker.Role).Resources.GPUs != 1 {
				break
			}
			shared = append(shared, worker.GPUs...)
		}
		for i, worker := range workers {
			p := place{worker, l.role(worker.Role), w.size, i, w.roleSizes[worker.Role], w.nodes, len(workers), worker.GPUs}
			if i < len(shared) {
				p.gpus = shared
			}
			if l.Part == nil || l.Part.NodeRank == w.nodes {
				w.ranks = append(w.ranks, newRank(p))
			}
			w.size++
			w.roleSizes[worker.Role]++
		}
		w.nodes++
	}
	return w
}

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

// environment returns what torchrun would tell a rank, and what roles add to that.
func (l *launcher) environment(w *world, p place) (env []string) {
	set := func(name string, value any) { env = append(env, fmt.Sprint(name, "=", value)) }
	if threads, chosen := os.LookupEnv("OMP_NUM_THREADS"); chosen || p.nodeSize > 1 {
		set("OMP_NUM_THREADS", cmp.Or(threads, "1"))
	}
	set("TORCH_NCCL_ASYNC_ERROR_HANDLING", cmp.Or(os.Getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING"), "1"))
	env = append(env, p.role.Env...) // which can change the above, but not the numbering

	set("RANK", p.global)
	set("WORLD_SIZE", w.size)
	set("LOCAL_RANK", p.local)
	set("LOCAL_WORLD_SIZE", p.nodeSize)
	set("GROUP_RANK", p.node)
	set("GROUP_WORLD_SIZE", w.nodes)
	set("ROLE_NAME", cmp.Or(p.role.Name, defaultRole))
	set("ROLE_RANK", p.roleRank)
	set("ROLE_WORLD_SIZE", w.roleSizes[p.role.Name])
	set("MASTER_ADDR", w.masterAddr)
	set("MASTER_PORT", w.masterPort)
	set("TORCHELASTIC_RUN_ID", l.ID)
	set("TORCHELASTIC_RESTART_COUNT", w.attempt)
	set("TORCHELASTIC_MAX_RESTARTS", l.MaxRestarts)
	set("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
	set("TORCHELASTIC_USE_AGENT_STORE", "False") // or rank 0 would start no store
	set("TORCHELASTIC_ERROR_FILE", l.errorFile(w, p))
	if len(p.gpus) > 0 {
		set("CUDA_VISIBLE_DEVICES", strings.Join(p.gpus, ","))
		set("LOCKSTEP_DEVICE", slices.Index(p.gpus, p.worker.GPUs[0]))
	}
	return env
}

// errorFile is where PyTorch's @record puts a traceback, on the rank's own node.
func (l *launcher) errorFile(w *world, p place) string {
	if l.logs != "" && p.worker.Node.Here {
		return filepath.Join(l.logFolder(w, p), "error.json")
	}
	return fmt.Sprintf("/tmp/lockstep-%s-%d-%d-error.json", fileName(l.ID), w.masterPort, p.global)
}

var interpreter = regexp.MustCompile(`(^|/)python[\d.]*$`)

// command returns a rank's arguments, and whether they are Python's. That runs unbuffered, or a
// busy rank would seem to have stalled.
func (l *launcher) command(p place) (args []string, python bool) {
	program := p.role.Command[0]
	if !interpreter.MatchString(program) {
		return p.role.Command, false
	} else if program == "python" {
		program = cmp.Or(l.Python, "python3")
	}
	return slices.Concat([]string{program, "-u"}, p.role.Command[1:]), true
}
