package report

import (
	"time"

	"github.com/lockstep/lockstep/cluster"
)

// Copy summarises a copy: a line for each node, then the whole.
func Copy(r *cluster.CopyReport, took time.Duration) Summary {
	var s Summary
	for _, n := range r.Nodes {
		switch {
		case n.Err != nil:
			s.add(n.Node, "failed")
		case n.Shares != "":
			s.add(n.Node, "shares its files with %s", n.Shares)
		case n.Files == 0:
			s.add(n.Node, "up to date")
		default:
			s.add(n.Node, "wrote %s, %s", count(n.Files, "file"), size(n.Bytes))
		}
	}
	s.add("copy", "%s: %s, %s; sent %s in %.1f s", r.Dst, count(r.Files, "file"), size(r.Bytes), size(r.Sent), took.Seconds())
	return s
}
