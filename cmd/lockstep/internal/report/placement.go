package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/kballard/go-shellquote"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/launch"
)

// Placement lays out where a job's ranks would run, with a row for each role on each node.
func Placement(job launch.Job, seats []cluster.Seat) string {
	var b strings.Builder
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "RANKS\tROLE\tNODE\tEACH RESERVES\tCOMMAND")
	offset := 0
	if job.Rendezvous != nil {
		offset = max(job.Rendezvous.NodeRank, 0) * len(seats)
	}
	for first, last := 0, 0; first < len(seats); first = last + 1 {
		seat := seats[first]
		for last = first; last+1 < len(seats) && seats[last+1].Role == seat.Role && seats[last+1].Node.Name == seat.Node.Name; {
			last++
		}
		ranks := fmt.Sprint(offset + first)
		if last > first {
			ranks += fmt.Sprint("-", offset+last)
		}
		role := job.Roles[slices.IndexFunc(job.Roles, func(r launch.Role) bool { return r.Name == seat.Role })]
		command := shellquote.Join(role.Command...)
		writeRow(table, ranks, cmp.Or(seat.Role, "default"), seat.Node.Name, role.Resources.String(), command)
	}
	table.Flush()
	return b.String()
}
