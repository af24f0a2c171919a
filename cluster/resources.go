package cluster

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

const (
	parts     = 10_000 // into which a unit of any resource divides, as on Ray
	tolerance = 1e-6   // absorbs the rounding in sums of fractions
)

// Resources are amounts to reserve. Nothing enforces them, but for the GPUs that a worker sees.
type Resources struct {
	CPUs   float64            `json:"cpus"`
	GPUs   float64            `json:"gpus"` // a whole number, or a share of one GPU
	Custom map[string]float64 `json:"custom,omitempty"`
}

// String lists the amounts that are not zero, as in "4 CPUs, 1 GPU, 2 ssd".
func (r Resources) String() string {
	var amounts []string
	for name, amount := range r.all {
		if amount != 0 {
			amounts = append(amounts, quantity(amount, name))
		}
	}
	if amounts == nil {
		return "nothing"
	}
	return strings.Join(amounts, ", ")
}

// plus returns r with n times more added. Neither argument changes.
func (r Resources) plus(more Resources, n float64) Resources {
	sum := Resources{r.CPUs + n*more.CPUs, r.GPUs + n*more.GPUs, maps.Clone(r.Custom)}
	for name, amount := range more.Custom {
		if sum.Custom == nil {
			sum.Custom = map[string]float64{}
		}
		sum.Custom[name] += n * amount
	}
	return sum
}

// rounded returns r in whole parts, so that ten tenths are one again.
func (r Resources) rounded() Resources {
	r = Resources{round(r.CPUs), round(r.GPUs), maps.Clone(r.Custom)}
	for name, amount := range r.Custom {
		r.Custom[name] = round(amount)
	}
	return r
}

// The names of the built-in resources, which are Ray's too.
const (
	cpu = "CPU"
	gpu = "GPU"
)

// all yields each resource's name and amount, in a fixed order.
func (r Resources) all(yield func(string, float64) bool) {
	if !yield(cpu, r.CPUs) || !yield(gpu, r.GPUs) {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(r.Custom)) {
		if !yield(name, r.Custom[name]) {
			return
		}
	}
}

func (r Resources) amount(name string) float64 {
	switch name {
	case cpu:
		return r.CPUs
	case gpu:
		return r.GPUs
	}
	return r.Custom[name]
}

// covers reports whether r has at least as much of everything as need.
func (r Resources) covers(need Resources) bool {
	for name, amount := range need.all {
		if amount > r.amount(name)+tolerance {
			return false
		}
	}
	return true
}

func (r Resources) validate() error {
	for name, amount := range r.all {
		if !(amount >= 0) || math.IsInf(amount, 0) || amount > 0 && round(amount) == 0 {
			return fmt.Errorf("%v is not an amount of %s", amount, name)
		}
	}
	for name := range r.Custom {
		if name == "" || name == cpu || name == gpu {
			return fmt.Errorf("%q cannot name a custom resource", name)
		}
	}
	if r.GPUs > 1 && r.GPUs != math.Trunc(r.GPUs) {
		return fmt.Errorf("%v GPUs are neither a whole number nor a share of one", r.GPUs)
	}
	return nil
}

func quantity(amount float64, name string) string {
	if amount = round(amount); amount != 1 && (name == cpu || name == gpu) {
		name += "s"
	}
	return strconv.FormatFloat(amount, 'f', -1, 64) + " " + name
}

func round(amount float64) float64 { return math.Round(amount*parts) / parts }
