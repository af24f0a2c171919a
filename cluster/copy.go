package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/lockstep/lockstep/cluster/internal/mirror"
	"github.com/lockstep/lockstep/internal/hint"
)

// A Copy is a file or directory to put on a job's nodes.
type Copy struct {
	// Src is on the driver's machine. If it is a symbolic link it is followed, and so are
	// links that lead out of it.
	Src string
	// Dst names the copy itself or, if it ends with a slash, the directory to hold it. It is
	// relative to the driver's working directory, and defaults to Src.
	Dst string
	// Progress, if set, is told how many bytes of Src have been read for an activity,
	// "comparing" or "sending". Calls do not overlap.
	Progress func(activity string, done, total int64)
}

// A CopyReport says what a copy did.
type CopyReport struct {
	Dst   string     `json:"dst"`   // the copy's absolute path
	Files int        `json:"files"` // the regular files in Src
	Bytes int64      `json:"bytes"` // their size
	Sent  int64      `json:"sent"`  // all the bytes that the driver sent
	Nodes []NodeCopy `json:"nodes"`
}

// A NodeCopy says what a copy did on one node.
type NodeCopy struct {
	Node  string `json:"node"`
	Files int    `json:"files"` // those written, because they were absent or different
	Bytes int64  `json:"bytes"` // their size
	// Shares is "the source", or another node's name, if this node sees those very files.
	Shares string `json:"shares,omitempty"`
	// Err is why the node lacks the copy. It wraps a [*LostError] if the node was lost.
	Err error `json:"-"`
}

// Copy puts a file or directory on each of the job's nodes. The nodes pass the data on to each
// other, so the driver sends it about once. Each file appears whole or not at all, with its
// mode and modification time. Files that have the right content already are not sent, and
// files that Src lacks are not removed.
//
// A node that fails does not stop the others: the report then comes with an error that joins
// each node's. After any other error the report is nil.
func (j *Job) Copy(ctx context.Context, c Copy) (*CopyReport, error) {
	targets := make([]mirror.Target, len(j.links))
	for i, l := range j.links {
		targets[i] = mirror.Target{Name: l.node.Name, URL: l.URL}
	}
	sent, err := mirror.Send(ctx, j.client, targets, mirror.Copy(c))
	if sent == nil {
		return nil, err
	}
	report := &CopyReport{Dst: sent.Dst, Files: sent.Files, Bytes: sent.Bytes, Sent: sent.Sent}
	var failures []error
	for i, outcome := range sent.Nodes {
		// A node's neighbour may be the first to miss it, but only the driver can call it lost.
		if outcome.Err != nil {
			if err := j.links[i].ping(ctx); err != nil {
				outcome.Err = hint.With(fmt.Errorf("copying %s: %w", sent.Dst, err), "copy again: the files that arrived are skipped")
			}
		}
		report.Nodes, failures = append(report.Nodes, NodeCopy(outcome)), append(failures, outcome.Err)
	}
	return report, errors.Join(failures...)
}

// ping returns nil if the agent still answers.
func (l *link) ping(ctx context.Context) error {
	return l.do(ctx, func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodHead, l.URL, nil)
		if err != nil {
			return err
		}
		response, err := l.Client.Do(request)
		if err != nil {
			return errors.Unwrap(err) // without the URL
		}
		return response.Body.Close()
	})
}
