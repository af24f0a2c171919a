package ray

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	beatInterval = 2 * time.Second // well within the shim's LAPSE
	parcelSize   = 2 << 20         // a parcel takes no more frames once it is this large
	logInterval  = "0.005"         // seconds between Ray's looks at the end of the log
)

// errHangUp is how a handler of frames ends a run without an error.
var errHangUp = errors.New("hang up")

// A link exchanges frames with a job's shim, in order and each once.
//
// Frames go up in numbered parcels, uploaded as if they were packages, which the shim takes
// out of Ray's key-value store. They come down in a log, which the shim writes in numbered
// pages and deletes as they are read. Either direction can resume after a failed request.
type link struct {
	job    *job
	outbox chan frame

	parcel  []byte // the one being uploaded
	parcels int    // how many have been uploaded

	page   uint32
	offset int64 // in the page, of the next frame
}

func newLink(j *job) *link { return &link{job: j, outbox: make(chan frame, window)} }

// send queues a frame, unless ctx ends while the queue is full.
func (l *link) send(ctx context.Context, f frame) {
	select {
	case l.outbox <- f:
	case <-ctx.Done():
	}
}

// run sends the queued frames and hands over those that arrive, until ctx, the job or handle
// ends it. A later run takes up where this one left off; between runs a link costs nothing.
func (l *link) run(ctx context.Context, handle func(frame) error) error {
	g, running := errgroup.WithContext(ctx)
	g.Go(func() error { return l.upload(running) })
	g.Go(func() error { return l.follow(running, handle) })
	g.Go(func() error { return l.beat(running) })
	switch err := g.Wait(); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, errHangUp):
		return nil
	default:
		return err
	}
}

// beat tells the shim that the driver lives, and finds out whether the shim does.
func (l *link) beat(ctx context.Context) error {
	for {
		if err := sleep(ctx, beatInterval); err != nil {
			return err
		}
		l.send(ctx, frame{kind: kindBeat})
		if _, err := l.job.check(ctx); err != nil {
			return err
		}
	}
}

func (l *link) parcelPath(n int) string { return fmt.Sprintf("%s%s-%d.zip", packages, l.job.id, n) }

// upload sends one parcel at a time, each with the frames that queued up behind the last.
func (l *link) upload(ctx context.Context) error {
	for {
		if l.parcel == nil {
			select {
			case f := <-l.outbox:
				l.parcel = f.appendTo(nil)
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			for len(l.outbox) > 0 && len(l.parcel) < parcelSize {
				l.parcel = (<-l.outbox).appendTo(l.parcel)
			}
		}
		if err := l.job.insist(ctx, http.MethodPut, l.parcelPath(l.parcels), l.parcel, nil); err != nil {
			return err
		}
		l.parcel = nil
		l.parcels++
	}
}

// sweep has Ray collect the parcels that the shim did not live to take. The dashboard cannot
// delete a package, but asking for one gives it a lease, at the end of which Ray does.
func (l *link) sweep(ctx context.Context) error {
	for n := l.parcels; n >= 0; n-- {
		err := l.job.call(ctx, http.MethodGet, l.parcelPath(n), nil, nil)
		switch {
		case status(err) != http.StatusNotFound && err != nil:
			return err
		case err != nil && n < l.parcels: // The shim took this one, and so all before it.
			return nil
		}
	}
	return nil
}

// follow hands over the frames of the log.
func (l *link) follow(ctx context.Context, handle func(frame) error) error {
	for failures := 0; ; {
		var broken error
		for f, err := range l.rest(ctx) {
			if broken = err; err != nil {
				break
			}
			failures = 0
			l.offset += int64(headerSize + len(f.payload))
			if f.kind == kindTurn {
				l.page, l.offset = l.page+1, 0
				l.send(ctx, f)
				break
			}
			if err := handle(f); err != nil {
				return err
			}
		}
		if broken == nil {
			continue
		}
		failures++
		if errors.Is(broken, errGarbled) || !transient(broken) || failures > int(outage/retryInterval) {
			return fmt.Errorf("following the log of %v: %w", l.job, broken)
		}
		if err := sleep(ctx, retryInterval); err != nil {
			return err
		}
	}
}

// rest yields the unread frames of the current page as they are written, and at last an error.
func (l *link) rest(ctx context.Context) iter.Seq2[frame, error] {
	return func(yield func(frame, error) bool) {
		body, err := l.job.open(ctx, http.MethodGet, fmt.Sprintf(
			"/api/v0/logs/stream?node_id=%s&filename=%s/%d&lines=-1&interval=%s",
			l.job.node, l.job.id, l.page, logInterval), nil)
		if err != nil {
			yield(frame{}, err)
			return
		}
		defer body.Close()
		r := bufio.NewReaderSize(body, 64<<10)
		if _, err := io.CopyN(io.Discard, r, l.offset); err != nil {
			yield(frame{}, err)
			return
		}
		for {
			if f, err := readFrame(r); !yield(f, err) || err != nil {
				return
			}
		}
	}
}
