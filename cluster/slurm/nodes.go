package slurm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

type node struct {
	cluster.Node
	arch string // "" until the node has booted once
}

// The states and flags of nodes that run nothing, and of those that take no new job.
var (
	dead   = []string{"DOWN", "NOT_RESPONDING"}
	closed = append([]string{"DRAIN", "FAIL", "FUTURE", "INVALID_REG"}, dead...)
)

// partitionNodes lists the nodes that take jobs in any of a comma-separated list of partitions.
// It also reports whether one that does not has GPUs.
func partitionNodes(ctx context.Context, list, gpuType string) (nodes []node, absentGPUs bool, err error) {
	partitions, err := findPartitions(ctx, cmp.Or(list, os.Getenv("SALLOC_PARTITION")))
	if err != nil {
		return nil, false, err
	}
	records, err := show(ctx, "node")
	if err != nil {
		return nil, false, err
	}
	for _, r := range records {
		has := parseGRES(onlyType(r["Gres"], gpuType))
		switch {
		case !overlap(strings.Split(r["Partitions"], ","), partitions):
		case inState(r, closed):
			absentGPUs = absentGPUs || has.GPUs > 0
		default:
			n := describe(r)
			n.Total = withCPUs(has, cmp.Or(r.number("CPUEfctv"), r.number("CPUTot")))
			n.Free = minus(n.Total, withCPUs(parseGRES(onlyType(r["GresUsed"], gpuType)), r.number("CPUAlloc")))
			nodes = append(nodes, n)
		}
	}
	if nodes == nil {
		return nil, false, hint.With(fmt.Errorf("no node of Slurm's partition %s is in service", strings.Join(partitions, " or ")),
			"'sinfo -R' says why; {Partition} chooses another")
	}
	return nodes, absentGPUs, nil
}

// findPartitions checks the names in a list, and takes an empty one for the default partition.
func findPartitions(ctx context.Context, list string) ([]string, error) {
	records, err := show(ctx, "partition")
	if err != nil {
		return nil, err
	}
	var known []string
	for _, r := range records {
		known = append(known, r["PartitionName"])
		if list == "" && r["Default"] == "YES" {
			list = r["PartitionName"]
		}
	}
	names := strings.Split(list, ",")
	for _, name := range names {
		if !slices.Contains(known, name) {
			which := fmt.Sprintf("partition named %q", name)
			if list == "" {
				which = "default partition"
			}
			return nil, hint.With(fmt.Errorf("the Slurm cluster has no %s", which), "give {Partition} one of %s", strings.Join(known, ", "))
		}
	}
	return names, nil
}

// jobNodes lists what a job holds on each of its live nodes, and what its steps leave of that.
func jobNodes(ctx context.Context, job, gpuType string) ([]node, error) {
	const fix = "unset SLURM_JOB_ID to ask for a new job"
	text, err := run(ctx, "scontrol", "--details", "show", "job", job)
	if err != nil {
		return nil, hint.With(fmt.Errorf("SLURM_JOB_ID is %s: %w", job, err), fix)
	}
	// The id of an array's last task also stands for the array, whose other tasks come along.
	for paragraph := range strings.SplitSeq(text, "\n\n") {
		if strings.HasPrefix(paragraph, "JobId="+job+" ") {
			text = paragraph
		}
	}
	holdings := parseHoldings(onlyType(text, gpuType))
	if holdings == nil || !strings.Contains(text, "JobState=RUNNING") {
		return nil, hint.With(fmt.Errorf("SLURM_JOB_ID is %s, but that job is not running", job), fix)
	}

	var nodes []node
	for i, h := range holdings {
		records, err := show(ctx, "node", h.hostlist)
		if err != nil {
			return nil, err
		}
		for j, r := range records {
			if !inState(r, dead) {
				n := describe(r)
				held := withCPUs(h.each, usableCPUs(h.each.CPUs, text, r))
				n.Head, n.Total, n.Free = i == 0 && j == 0, held, held
				nodes = append(nodes, n)
			}
		}
	}
	return nodes, subtractSteps(ctx, job, nodes)
}

// subtractSteps takes what a job's steps have reserved from what its nodes have free.
func subtractSteps(ctx context.Context, job string, nodes []node) error {
	steps, err := showSteps(ctx, job)
	if err != nil {
		return err
	}
	for _, s := range steps {
		// Slurm does not say which steps overlap. These always do.
		if s["State"] != "RUNNING" || slices.Contains([]string{"batch", "extern", "interactive", overlappingStep}, s["Name"]) {
			continue
		}
		names, err := run(ctx, "scontrol", "show", "hostnames", s["NodeList"])
		if err != nil {
			return err
		}
		count := max(s.number("Nodes"), 1)
		each := withCPUs(parseGRES(s["TresPerNode"]), s.number("CPUs")/count)
		each.GPUs = max(each.GPUs, parseGRES(s["TresPerStep"]).GPUs/count)
		for name := range strings.FieldsSeq(names) {
			if i := slices.IndexFunc(nodes, func(n node) bool { return n.Name == name }); i >= 0 {
				nodes[i].Free = minus(nodes[i].Free, each)
			}
		}
	}
	return nil
}

func describe(r record) node {
	n := node{arch: r["Arch"]}
	n.Name, n.Address = r["NodeName"], r["NodeAddr"]
	host, _ := os.Hostname()
	short, _, _ := strings.Cut(host, ".")
	n.Here = r["NodeHostName"] == host || r["NodeHostName"] == short
	return n
}

// inState reads states such as "IDLE+DRAIN".
func inState(r record, states []string) bool {
	return overlap(strings.Split(r["State"], "+"), states)
}

func overlap(a, b []string) bool {
	return slices.ContainsFunc(a, func(s string) bool { return slices.Contains(b, s) })
}

func withCPUs(r cluster.Resources, cpus float64) cluster.Resources {
	r.CPUs = cpus
	return r
}

// minus stops at zero, and changes neither argument.
func minus(have, used cluster.Resources) cluster.Resources {
	left := cluster.Resources{CPUs: max(have.CPUs-used.CPUs, 0), GPUs: max(have.GPUs-used.GPUs, 0), Custom: maps.Clone(have.Custom)}
	for name, amount := range left.Custom {
		left.Custom[name] = max(amount-used.Custom[name], 0)
	}
	return left
}
