package mirror

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
)

// A Target is a node: a name for messages, and the URL at which the source and the other
// nodes reach its [Handler].
type Target struct{ Name, URL string }

// A Copy says what to send, and where.
type Copy struct {
	// Src is a file or directory on this machine.
	Src string
	// Dst names the copy on the nodes or, if it ends with a slash, the directory to hold it. It is
	// made absolute here, and defaults to Src.
	Dst string
	// Progress, if set, is told how many bytes the source has read for an activity,
	// "comparing" or "sending". Calls do not overlap.
	Progress func(activity string, done, total int64)
}

// A Report says what a copy did.
type Report struct {
	Dst   string
	Files int       // regular files in the source
	Bytes int64     // their size
	Sent  int64     // all that the source sent, manifests included
	Nodes []Outcome // in the order of the targets
}

// An Outcome is what a copy did on one node.
type Outcome struct {
	Node   string
	Files  int    // files written
	Bytes  int64  // their size
	Shares string // "the source", or the node whose copy this one sees, if either
	Err    error
}

// Send copies a file or directory to every target. If only nodes fail, it finishes the others and
// returns the report along with the nodes' errors, joined.
func Send(ctx context.Context, client *http.Client, targets []Target, c Copy) (*Report, error) {
	src, err := scan(c.Src)
	if err != nil {
		return nil, err
	}
	dst, err := c.destination()
	if err != nil {
		return nil, err
	}
	s := &sender{
		client: client, source: src, dst: dst, id: rand.Text(), progress: c.Progress,
		holders: map[stamp]string{src.manifest.stamp(src.path, src.unfollowed): "the source"},
	}
	nodes := make([]*node, len(targets))
	for i, target := range targets {
		nodes[i] = &node{Target: target, outcome: Outcome{Node: target.Name}}
	}
	if err := s.send(ctx, nodes); err != nil {
		return nil, err
	}

	report := &Report{Dst: dst, Sent: s.sent}
	report.Files, report.Bytes = src.manifest.measure(src.manifest.files())
	var failures []error
	for _, n := range nodes {
		report.Nodes = append(report.Nodes, n.outcome)
		failures = append(failures, n.outcome.Err)
	}
	return report, errors.Join(failures...)
}

func (c Copy) destination() (string, error) {
	src, err := filepath.Abs(c.Src)
	if err != nil || c.Dst == "" {
		return src, err
	}
	dst := c.Dst
	if strings.HasSuffix(dst, "/") {
		dst = filepath.Join(dst, filepath.Base(src))
	}
	if dst, err = filepath.Abs(dst); err == nil && strings.HasPrefix(dst, src+"/") {
		if info, err := os.Stat(src); err == nil && info.IsDir() {
			return "", hint.With(fmt.Errorf("cannot copy %s into itself, at %s", src, dst), "choose a DST outside SRC")
		}
	}
	return dst, err
}

// A sender is the source's side of one copy.
type sender struct {
	client   *http.Client
	source   *source
	dst, id  string
	progress func(activity string, done, total int64)
	holders  map[stamp]string // who is known to have the whole copy
	sent     int64
}

// A node is what the sender knows of a target.
type node struct {
	Target
	files   set    // what it is asked to compare or to write
	answer  answer // to the latest step
	outcome Outcome
}

// failed reports whether the node failed the latest step, and makes that its outcome.
func (n *node) failed() bool {
	if n.answer.Failure == "" {
		return false
	}
	n.outcome.Err = fmt.Errorf("%s: %s", n.Name, n.answer.Failure)
	if n.answer.Hint != "" {
		n.outcome.Err = hint.With(n.outcome.Err, "%s", n.answer.Hint)
	}
	return true
}

// send updates one node of each set of twins, and then any twin that does not see the result.
func (s *sender) send(ctx context.Context, nodes []*node) error {
	lacking, err := s.survey(ctx, nodes)
	if err != nil {
		return err
	}
	writers, twins := splitTwins(lacking)
	if err := s.update(ctx, writers); err != nil {
		return err
	}
	if lacking, err = s.survey(ctx, twins); err != nil {
		return err
	}
	return s.update(ctx, lacking)
}

// survey returns the nodes that neither fail nor see a holder's files.
func (s *sender) survey(ctx context.Context, nodes []*node) (lacking []*node, err error) {
	if err := s.ask(ctx, survey, nodes, nil); err != nil {
		return nil, err
	}
	for _, n := range nodes {
		if holder, ok := s.holders[n.answer.Stamp]; ok {
			n.outcome.Shares = holder
		} else if !n.failed() {
			lacking = append(lacking, n)
		}
	}
	return lacking, nil
}

func splitTwins(nodes []*node) (first, others []*node) {
	seen := map[stamp]bool{}
	for _, n := range nodes {
		if seen[n.answer.Stamp] {
			others = append(others, n)
		} else {
			first = append(first, n)
		}
		seen[n.answer.Stamp] = true
	}
	return first, others
}

// update sends surveyed nodes the files that they need.
func (s *sender) update(ctx context.Context, nodes []*node) error {
	var unsure []*node
	for _, n := range nodes {
		if n.files = n.answer.Matches; len(n.files) > 0 {
			unsure = append(unsure, n)
		}
	}
	if err := s.ask(ctx, compare, unsure, s.writeChecksums); err != nil {
		return err
	}

	nodes = slices.DeleteFunc(nodes, (*node).failed)
	for _, n := range nodes {
		n.files = s.source.manifest.files()
		n.files.removeAll(n.answer.Matches)
	}
	if err := s.ask(ctx, deliver, nodes, s.writeArchive); err != nil {
		return err
	}
	for _, n := range slices.DeleteFunc(nodes, (*node).failed) {
		n.outcome.Files, n.outcome.Bytes = s.source.manifest.measure(n.files)
		s.holders[n.answer.Stamp] = n.Name
	}
	return nil
}
