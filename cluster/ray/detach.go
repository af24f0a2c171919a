package ray

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"github.com/kballard/go-shellquote"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Driver is what [Engine.Detach] runs. It starts in a copy of the engine's Folder.
type Driver = cluster.Driver

// Detach submits a driver as a Ray job, and returns the job's id once it runs.
func (e *Engine) Detach(ctx context.Context, driver Driver) (id string, err error) {
	if e.Folder == "" {
		return "", errors.New("a detached driver needs the engine's Folder")
	}
	d, err := connect(ctx, e.Address, e.Token)
	if err != nil {
		return "", err
	}
	directory, err := newSnapshot(e.Folder, driver.Input)
	if err != nil {
		return "", err
	}
	env, err := d.environment(ctx, e.Binary, directory)
	if err != nil {
		return "", err
	}
	env.Variables["RAY_JOB_STOP_WAIT_TIME_S"] = strconv.Itoa(int(driver.Grace.Seconds()) + 1)

	j := newJob(d, "lockstep-run-")
	err = j.submit(ctx, "exec python3 -m lockstep_shim.driver "+shellquote.Join(driver.Args...), env)
	for r := (record{Status: "PENDING"}); err == nil && r.Status == "PENDING"; {
		if err = sleep(ctx, pollInterval); err == nil {
			r, err = j.record(ctx)
		}
		if err == nil && r.Status == "FAILED" && r.ExitCode == 0 { // so the driver never ran
			return "", j.ending(r)
		}
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		return "", errors.Join(err, j.stop(ctx))
	}
	return j.id, nil
}

// Attach copies a Ray job's output to w, from its start until the job ends, and returns the exit
// status of its driver. That of a job that was stopped is 143, as for SIGTERM.
func (e *Engine) Attach(ctx context.Context, id string, w io.Writer) (code int, err error) {
	j, err := e.find(ctx, id)
	if err != nil {
		return 0, err
	}
	var copied int64
	for heard := time.Now(); ; {
		before := copied
		tailErr := j.tail(ctx, w, &copied)
		r, err := j.record(ctx)
		if copied > before {
			heard = time.Now()
		}
		switch {
		case err != nil:
			return 0, err
		case tailErr == nil && r.ended():
			return j.outcome(r)
		case errors.Is(tailErr, errCutOff) && !r.ended():
			heard = time.Now() // a job that is quiet for days can be cut off any number of times
		case tailErr != nil && time.Since(heard) > outage:
			return 0, fmt.Errorf("following %v: %w", j, tailErr)
		}
		if err := sleep(ctx, time.Second); err != nil {
			return 0, err
		}
	}
}

func (j *job) outcome(r record) (code int, err error) {
	switch {
	case r.Status == "SUCCEEDED":
		return 0, nil
	case r.Status == "STOPPED":
		return 128 + int(syscall.SIGTERM), nil
	case r.Status == "FAILED" && r.ExitCode > 0:
		return r.ExitCode, nil
	}
	return 0, j.ending(r)
}

// errCutOff is the end of a connection that had been made, as when a proxy finds it idle.
var errCutOff = errors.New("the connection was cut")

// tail copies the log, which Ray always sends from its start, less what was copied before.
func (j *job) tail(ctx context.Context, w io.Writer, copied *int64) error {
	header := http.Header{}
	if j.token != "" {
		header.Set("Authorization", "Bearer "+j.token)
	}
	address := j.url.JoinPath(j.path(), "logs", "tail").String()
	conn, _, err := websocket.Dial(ctx, address, &websocket.DialOptions{HTTPClient: client, HTTPHeader: header})
	if err != nil {
		return err
	}
	defer conn.CloseNow() //nolint:errcheck // nothing was written
	conn.SetReadLimit(64 << 20)
	for seen := int64(0); ; {
		_, text, err := conn.Read(ctx)
		if websocket.CloseStatus(err) == websocket.StatusNormalClosure {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w: %w", errCutOff, err)
		}
		if seen += int64(len(text)); seen > *copied {
			if _, err := w.Write(text[int64(len(text))-(seen-*copied):]); err != nil {
				return err
			}
			*copied = seen
		}
	}
}

// Stop stops a Ray job, and returns once it has ended, with whether it was still running.
func (e *Engine) Stop(ctx context.Context, id string) (stopped bool, err error) {
	j, err := e.find(ctx, id)
	if err != nil {
		return false, err
	}
	if r, err := j.record(ctx); err != nil || r.ended() {
		return false, err
	}
	return true, j.stop(ctx)
}

func (e *Engine) find(ctx context.Context, id string) (*job, error) {
	d, err := connect(ctx, e.Address, e.Token)
	if err != nil {
		return nil, err
	}
	j := &job{dashboard: d, id: id}
	if id == url.PathEscape(id) && id != "" && id[0] != '.' {
		if _, err = j.record(ctx); status(err) != http.StatusNotFound {
			return j, err
		}
	}
	return nil, hint.With(fmt.Errorf("%v has no job %q", d, id), "give the id that 'lockstep run --detach' printed; 'ray job list' has them all")
}
