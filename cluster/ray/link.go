package ray

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	beatInterval = 2 * time.Second        // well within the shim's LAPSE
	uploadSize   = 2 << 20                // an upload takes no more frames once it is this large
	longestPause = 250 * time.Millisecond // between two looks for the next page
)

// errHangUp is how a handler of frames ends a run without an error.
var errHangUp = errors.New("hang up")

// A link exchanges frames with a job's shim, in order and each once.
//
// Frames go up in numbered uploads, sent as if they were packages, which the shim takes
// out of Ray's key-value store. They come down in numbered pages, fetched as if they were logs,
// which the shim deletes once they have been read. Any request can safely be repeated.
type link struct {
	job    *job
	outbox chan frame
	wake   chan struct{} // an upload has gone up that may get a reply

	pending []byte // the upload under way
	uploads int    // how many are done
	page    uint32 // the next to read
}

func newLink(j *job) *link {
	return &link{job: j, outbox: make(chan frame, window), wake: make(chan struct{}, 1)}
}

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
	g.Go(func() error { return l.download(running, handle) })
	g.Go(func() error { l.beat(running); return nil })
	g.Go(func() error { return l.job.watch(running) })
	switch err := g.Wait(); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, errHangUp):
		return nil
	default:
		return err
	}
}

// beat tells the shim that the driver lives.
func (l *link) beat(ctx context.Context) {
	for sleep(ctx, beatInterval) == nil {
		l.send(ctx, frame{kind: kindBeat})
	}
}

func (l *link) uploadPath(n int) string { return fmt.Sprintf("%s%s-%d.zip", packages, l.job.id, n) }

// upload sends one package at a time, each with the frames that queued up behind the last.
func (l *link) upload(ctx context.Context) error {
	for {
		if l.pending == nil {
			select {
			case f := <-l.outbox:
				l.pending = f.appendTo(nil)
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			for len(l.outbox) > 0 && len(l.pending) < uploadSize {
				l.pending = (<-l.outbox).appendTo(l.pending)
			}
		}
		if err := l.job.retry(ctx, http.MethodPut, l.uploadPath(l.uploads), l.pending, nil); err != nil {
			return err
		}
		if len(l.pending) > headerSize { // more than a beat
			select {
			case l.wake <- struct{}{}:
			default:
			}
		}
		l.pending = nil
		l.uploads++
	}
}

// sweep has Ray collect the uploads that the shim did not live to take. The dashboard cannot
// delete a package, but asking for one gives it a lease, at the end of which Ray does.
func (l *link) sweep(ctx context.Context) error {
	for n := l.uploads; n >= 0; n-- { // An interrupted upload may have arrived too.
		err := l.job.call(ctx, http.MethodGet, l.uploadPath(n), nil, nil)
		switch {
		case status(err) != http.StatusNotFound && err != nil:
			return err
		case err != nil && n < l.uploads: // The shim took this one, and so all before it.
			return nil
		}
	}
	return nil
}

// download hands over the frames of each page as it appears. It has to poll, and does so often
// during an exchange and seldom when idle.
//
// The dashboard can also follow a log, but it misses that a client has left until it has more to
// send. Each such request would hold one of the state API's 100 places for ever.
func (l *link) download(ctx context.Context, handle func(frame) error) error {
	for active := time.Now(); ; {
		var page []byte
		target := fmt.Sprintf("/api/v0/logs/file?node_id=%s&filename=%s/%d&lines=-1", l.job.node, l.job.id, l.page)
		if err := l.job.retry(ctx, http.MethodGet, target, nil, &page); err != nil {
			return err
		}
		frames, complete := parsePage(page)
		if !complete {
			select {
			case <-time.After(min(time.Since(active)/4, longestPause)):
			case <-l.wake:
				active = time.Now()
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			continue
		}
		l.send(ctx, frame{kind: kindTurn, number: l.page})
		l.page++
		for _, f := range frames {
			if err := handle(f); err != nil {
				return err
			}
		}
		active = time.Now()
	}
}
