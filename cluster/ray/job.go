package ray

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/lockstep/lockstep/internal/hint"
)

const (
	pollInterval  = 50 * time.Millisecond // between looks at a job that is starting or stopping
	watchInterval = 2 * time.Second       // and at one that runs
)

// A job is a Ray job that runs the shim.
type job struct {
	*dashboard
	id   string
	node string // Ray's id of the node that runs the shim, once it does
}

func newJob(d *dashboard) *job {
	return &job{dashboard: d, id: "lockstep-" + strings.ToLower(rand.Text()[:16])}
}

func (j *job) String() string { return "Ray job " + j.id }

// A record is what Ray knows of a job.
type record struct {
	Status  string
	Message string
	Node    string `json:"driver_node_id"`
	Session string `json:"job_id"` // set once the entry point has connected to Ray
}

func (r record) ended() bool { return r.Status != "PENDING" && r.Status != "RUNNING" }

// start submits the job with a package as its working directory, and waits until the shim runs.
func (j *job) start(ctx context.Context, uri string) error {
	submission, err := json.Marshal(map[string]any{
		"submission_id": j.id,
		"entrypoint":    "exec python3 -m lockstep_shim " + j.id,
		"runtime_env":   map[string]string{"working_dir": uri},
	})
	if err != nil {
		return err
	}
	// An abandoned request could create the job after stop has looked for it.
	if err := j.call(context.WithoutCancel(ctx), http.MethodPost, "/api/jobs/", submission, nil); err != nil {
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

// check returns the job's record, or an error if the job has ended.
func (j *job) check(ctx context.Context) (r record, err error) {
	err = j.insist(ctx, http.MethodGet, "/api/jobs/"+j.id, nil, &r)
	switch {
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case err != nil:
	case r.Status == "FAILED":
		err = hint.With(fmt.Errorf("%v failed: %s", j, lastLine(r.Message)), "'ray job logs %s' tells more", j.id)
	case r.Status == "STOPPED":
		err = fmt.Errorf("%v was stopped", j)
	case r.ended():
		err = fmt.Errorf("%v has ended", j)
	}
	return r, err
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
		var r record
		err := j.insist(ctx, http.MethodGet, "/api/jobs/"+j.id, nil, &r)
		if status(err) == http.StatusNotFound || err == nil && r.ended() {
			return nil
		}
		if err == nil {
			err = j.insist(ctx, http.MethodPost, "/api/jobs/"+j.id+"/stop", nil, nil)
		}
		if err == nil {
			err = sleep(ctx, pollInterval)
		}
		if err != nil {
			return fmt.Errorf("stopping %v: %w", j, err)
		}
	}
}
