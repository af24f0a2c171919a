package ray

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

const (
	pollInterval  = 50 * time.Millisecond // between looks at a job that is starting or stopping
	watchInterval = 2 * time.Second       // and at one that runs
)

// A job is a Ray job that runs the shim, or a detached driver.
type job struct {
	*dashboard
	id   string
	node string // Ray's id of the node that runs the shim, once it does
}

func newJob(d *dashboard, prefix string) *job {
	return &job{dashboard: d, id: prefix + strings.ToLower(rand.Text()[:16])}
}

func (j *job) path() string { return "/api/jobs/" + j.id }

func (j *job) String() string { return "Ray job " + j.id }

// A record is what Ray knows of a job.
type record struct {
	Status   string
	Message  string
	Node     string `json:"driver_node_id"`
	Session  string `json:"job_id"` // set once the entry point has connected to Ray
	ExitCode int    `json:"driver_exit_code"`
}

func (r record) ended() bool { return r.Status != "PENDING" && r.Status != "RUNNING" }

func (j *job) submit(ctx context.Context, entrypoint string, env runtimeEnv) error {
	submission, err := json.Marshal(map[string]any{"submission_id": j.id, "entrypoint": entrypoint, "runtime_env": env})
	if err != nil {
		return err
	}
	// An abandoned request could create the job after stop has looked for it.
	return j.call(context.WithoutCancel(ctx), http.MethodPost, "/api/jobs/", submission, nil)
}

// start submits the shim, and waits until it runs.
func (j *job) start(ctx context.Context, env runtimeEnv) error {
	if err := j.submit(ctx, "exec python3 -m lockstep_shim "+j.id, env); err != nil {
		return err
	}
	for {
		r, err := j.check(ctx)
		if err != nil {
			return err
		}
		if r.Node != "" && r.Session != "" {
			j.node = r.Node
			return nil
		}
		if err := sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}

func (j *job) record(ctx context.Context) (r record, err error) {
	if err = j.retry(ctx, http.MethodGet, j.path(), nil, &r); ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return r, err
}

// check returns the job's record, or an error if the job has ended.
func (j *job) check(ctx context.Context) (record, error) {
	r, err := j.record(ctx)
	if err == nil && r.ended() {
		err = j.ending(r)
	}
	return r, err
}

func (j *job) ending(r record) error {
	switch r.Status {
	case "FAILED":
		return hint.With(fmt.Errorf("%v failed: %s", j, lastLine(r.Message)), "'ray job logs %s' tells more", j.id)
	case "STOPPED":
		return fmt.Errorf("%w: %v was stopped", cluster.ErrCancelled, j)
	}
	return fmt.Errorf("%v has ended", j)
}

func (j *job) cancelled(ctx context.Context) error {
	var r record
	if j.call(ctx, http.MethodGet, j.path(), nil, &r) == nil && r.Status == "STOPPED" {
		return j.ending(r)
	}
	return nil
}

// watch returns when the job or ctx has ended, with the reason.
func (j *job) watch(ctx context.Context) (err error) {
	for err == nil {
		if err = sleep(ctx, watchInterval); err == nil {
			_, err = j.check(ctx)
		}
	}
	return err
}

// stop ends the job, if there is one, and waits until it has ended. It keeps asking, because
// Ray drops a request that comes before the job's supervisor exists.
func (j *job) stop(ctx context.Context) error {
	for {
		r, err := j.record(ctx)
		if status(err) == http.StatusNotFound || err == nil && r.ended() {
			return nil
		}
		if err == nil {
			err = j.retry(ctx, http.MethodPost, j.path()+"/stop", nil, nil)
		}
		if err == nil {
			err = sleep(ctx, pollInterval)
		}
		if err != nil {
			return fmt.Errorf("stopping %v: %w", j, err)
		}
	}
}
