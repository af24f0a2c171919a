package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/lockstep/lockstep/cluster"
)

// Nodes lays out nodes as a table. Amounts read "free/total".
func Nodes(nodes []cluster.Node) string {
	var b strings.Builder
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tADDRESS\tFREE CPUS\tFREE GPUS\tOTHER")
	for _, n := range nodes {
		var other []string
		if n.Head {
			other = append(other, "head")
		}
		for _, name := range slices.Sorted(maps.Keys(n.Total.Custom)) {
			other = append(other, name+" "+share(n.Free.Custom[name], n.Total.Custom[name]))
		}
		writeRow(table, n.Name, n.Address,
			share(n.Free.CPUs, n.Total.CPUs), share(n.Free.GPUs, n.Total.GPUs), strings.Join(other, ", "))
	}
	table.Flush()
	return b.String()
}

func share(free, total float64) string { return fmt.Sprintf("%.6g/%.6g", free, total) }
