package launch

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch/internal/waiting"
)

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
	if len(p.gpus) > 0 {
		set("CUDA_VISIBLE_DEVICES", strings.Join(p.gpus, ","))
		set("LOCKSTEP_DEVICE", slices.Index(p.gpus, p.worker.GPUs[0]))
	}
	return env
}

// private gives a rank a directory for the observer, and for the traceback that PyTorch's @record
// writes, which no other user can read.
func (l *launcher) private(w *world, r *rank) *cluster.Private {
	private := &cluster.Private{Paths: map[string]string{"TORCHELASTIC_ERROR_FILE": "error.json"}}
	if l.logs != "" && r.worker.Node.Here {
		private.Paths["TORCHELASTIC_ERROR_FILE"] = filepath.Join(l.logDirectory(w, r.place), "error.json")
	}
	if !l.NoWatch {
		private.Files, private.SearchPath = waiting.Files, "PYTHONPATH"
		private.Pipes, private.Hear = []string{waiting.Notes, waiting.Dumps}, r.hear
	}
	return private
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
