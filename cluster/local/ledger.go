package local

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/cluster"
)

// tolerance absorbs the rounding in sums of fractions.
const tolerance = 1e-6

// A ledger records what the machine's jobs hold.
type ledger struct {
	total cluster.Resources
	gpus  []string

	mu    sync.Mutex
	held  map[*holding]bool
	freed chan struct{} // closed and replaced when a holding ends
}

type holding struct {
	cluster.Resources
	gpus []int
}

func newLedger(cpus float64, gpus []string, custom map[string]float64) *ledger {
	total := cluster.Resources{CPUs: cpus, GPUs: float64(len(gpus)), Custom: custom}
	return &ledger{total: total, gpus: gpus, held: map[*holding]bool{}, freed: make(chan struct{})}
}

func (l *ledger) free() cluster.Resources {
	l.mu.Lock()
	defer l.mu.Unlock()
	free, _ := l.balance()
	return free
}

// balance returns what is free, and how much of each GPU.
func (l *ledger) balance() (free cluster.Resources, gpus []float64) {
	free, gpus = l.total, slices.Repeat([]float64{1}, len(l.gpus))
	free.Custom = maps.Clone(free.Custom)
	for h := range l.held {
		free.CPUs, free.GPUs = free.CPUs-h.CPUs, free.GPUs-h.GPUs
		for name := range free.Custom {
			free.Custom[name] -= h.Custom[name]
		}
		for _, i := range h.gpus {
			gpus[i] -= min(h.GPUs, 1)
		}
	}
	return free, gpus
}

// take waits until need is free and holds it. It returns the ids of the GPUs.
func (l *ledger) take(ctx context.Context, need cluster.Resources, waiting func(string)) (ids []string, giveBack func(), err error) {
	for told := false; ; told = true {
		h, freed := l.tryTake(need)
		if h != nil {
			for _, i := range h.gpus {
				ids = append(ids, l.gpus[i])
			}
			return ids, func() { l.giveBack(h) }, nil
		}
		if !told && waiting != nil {
			waiting(fmt.Sprintf("other jobs of this program hold what it needs (%v)", need))
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, nil, context.Cause(ctx)
		}
	}
}

func (l *ledger) tryTake(need cluster.Resources) (*holding, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	free, gpus := l.balance()
	h := &holding{Resources: need}
	for i, left := range gpus {
		if float64(len(h.gpus)) < need.GPUs && left+tolerance >= min(need.GPUs, 1) {
			h.gpus = append(h.gpus, i)
		}
	}
	fits := need.CPUs <= free.CPUs+tolerance && need.GPUs <= float64(len(h.gpus))
	for name, amount := range need.Custom {
		fits = fits && amount <= free.Custom[name]+tolerance
	}
	if !fits {
		return nil, l.freed
	}
	l.held[h] = true
	return h, nil
}

func (l *ledger) giveBack(h *holding) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.held, h)
	close(l.freed)
	l.freed = make(chan struct{})
}
