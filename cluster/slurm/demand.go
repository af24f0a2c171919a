package slurm

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

// A demand is a claim as Slurm can grant it: the same whole amounts on each of so many nodes.
type demand struct {
	count int
	each  cluster.Resources
	named []string // the nodes, if the claim chose them

	suitable []node   // at least count; first those that have room now
	unsuited bool     // some node is not among them
	foreign  []string // the nodes that cannot run the binary
}

// fit turns bundles into a demand, or says why idle nodes could not meet it.
func fit(bundles []cluster.Bundle, nodes []node, b binary) (demand, error) {
	if len(bundles) == 0 {
		return demand{}, errors.New("the claim has no bundles")
	}
	d := demand{count: len(bundles), each: largest(bundles)}
	for _, bundle := range bundles {
		if bundle.Node != "" {
			d.named = append(d.named, bundle.Node)
		}
	}
	var mismatch error
	var busy []node
	for _, n := range nodes {
		if d.named != nil && !slices.Contains(d.named, n.Name) || !covers(n.Total, d.each) {
			continue
		}
		if err := b.runsOn(n); err != nil {
			mismatch, d.foreign = err, append(d.foreign, n.Name)
		} else if covers(n.Free, d.each) {
			d.suitable = append(d.suitable, n)
		} else {
			busy = append(busy, n)
		}
	}
	d.suitable = append(d.suitable, busy...)
	d.unsuited = len(d.suitable) < len(nodes)

	switch large := len(d.suitable) + len(d.foreign); {
	case large < d.count:
		return d, d.shortfall(large)
	case len(d.suitable) < d.count:
		return d, mismatch
	}
	return d, nil
}

// largest returns the most that any bundle has of each resource, rounded up.
func largest(bundles []cluster.Bundle) cluster.Resources {
	most := cluster.Resources{Custom: map[string]float64{}}
	for _, b := range bundles {
		most.CPUs = max(most.CPUs, math.Ceil(b.Resources.CPUs))
		most.GPUs = max(most.GPUs, math.Ceil(b.Resources.GPUs))
		for name, amount := range b.Resources.Custom {
			if amount > 0 {
				most.Custom[name] = max(most.Custom[name], math.Ceil(amount))
			}
		}
	}
	if most.GPUs > 0 || len(most.Custom) > 0 {
		most.CPUs = max(most.CPUs, 1) // a task takes one, asked for or not
	}
	return most
}

func covers(have, need cluster.Resources) bool {
	for name, amount := range need.Custom {
		if amount > have.Custom[name] {
			return false
		}
	}
	return need.CPUs <= have.CPUs && need.GPUs <= have.GPUs
}

func (d demand) shortfall(found int) error {
	where := fmt.Sprintf("each of %d nodes", d.count)
	if d.named != nil {
		where = strings.Join(d.named, " and on ")
	} else if d.count == 1 {
		where = "one node"
	}
	return hint.With(
		fmt.Errorf("%w: Slurm would have to reserve %v on %s, and can on only %d", cluster.ErrNeverFits, d.each, where, found),
		"Slurm gives all nodes of a request the same, so start unlike roles as separate jobs; 'lockstep nodes' lists what the nodes have")
}

func (d demand) nothing() bool { return d.each.CPUs == 0 }

func (d demand) chosen() (names []string) {
	for _, n := range d.suitable[:d.count] {
		names = append(names, n.Name)
	}
	return names
}

// byGPUs groups the chosen nodes by their number of GPUs.
func (d demand) byGPUs() map[float64][]string {
	groups := map[float64][]string{}
	for _, n := range d.suitable[:d.count] {
		groups[n.Total.GPUs] = append(groups[n.Total.GPUs], n.Name)
	}
	return groups
}

func cpuOption(r cluster.Resources) string {
	return fmt.Sprintf("--cpus-per-task=%.0f", max(r.CPUs, 1))
}

// gresOption is explicit even about none, since a step otherwise takes all that its job asked for.
func gresOption(r cluster.Resources, gpuType string) string {
	var parts []string
	if r.GPUs > 0 {
		parts = append(parts, fmt.Sprintf("gpu:%s%.0f", typePrefix(gpuType), r.GPUs))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Custom)) {
		parts = append(parts, fmt.Sprintf("%s:%.0f", name, r.Custom[name]))
	}
	if parts == nil {
		return "--gres=none"
	}
	return listOption("--gres", parts)
}

func typePrefix(gpuType string) string { return strings.TrimPrefix(gpuType+":", ":") }

func listOption(name string, values []string) string {
	return option(name, strings.Join(values, ","))
}
