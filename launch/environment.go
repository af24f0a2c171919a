package launch

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
)

// rankEnvironment returns the variables that torchrun would set for a rank, and those of the rank's role.
func rankEnvironment(job Job, w *world, p position) (env []string) {
	set := func(name string, value any) { env = append(env, fmt.Sprint(name, "=", value)) }
	if threads, chosen := os.LookupEnv("OMP_NUM_THREADS"); chosen || p.ranksOnNode > 1 {
		set("OMP_NUM_THREADS", cmp.Or(threads, "1"))
	}
	set("TORCH_NCCL_ASYNC_ERROR_HANDLING", cmp.Or(os.Getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING"), "1"))
	env = append(env, p.role.Env...) // Later values win, so a role can override only the two above.

	set("RANK", p.globalRank)
	set("WORLD_SIZE", len(w.ranks))
	set("LOCAL_RANK", p.localRank)
	set("LOCAL_WORLD_SIZE", p.ranksOnNode)
	set("GROUP_RANK", p.nodeRank)
	set("GROUP_WORLD_SIZE", w.nodeCount)
	set("ROLE_NAME", cmp.Or(p.role.Name, defaultRole))
	set("ROLE_RANK", p.roleRank)
	set("ROLE_WORLD_SIZE", w.roleSizes[p.role.Name])
	set("MASTER_ADDR", w.masterAddr)
	set("MASTER_PORT", w.masterPort)
	set("TORCHELASTIC_RUN_ID", job.ID)
	set("TORCHELASTIC_RESTART_COUNT", w.attempt)
	set("TORCHELASTIC_MAX_RESTARTS", job.MaxRestarts)
	set("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
	set("TORCHELASTIC_USE_AGENT_STORE", "False") // With "True", rank 0 would not start a store.
	if len(p.visibleGPUs) > 0 {
		set("CUDA_VISIBLE_DEVICES", strings.Join(p.visibleGPUs, ","))
		set("LOCKSTEP_DEVICE", slices.Index(p.visibleGPUs, p.worker.GPUs[0]))
	}
	return env
}
