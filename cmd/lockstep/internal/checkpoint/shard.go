package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/ints"
	"github.com/lockstep/lockstep/reshard"
)

// maxPieces limits the shards of all ranks of a mesh together, counting like weights once.
const maxPieces = 1 << 24

// Tensors says where each weight is on two meshes. The ranks of from start at 0, and those of to
// at firstReceiver. It also returns the matrices that tensor parallelism has no rule for, and
// which it therefore replicates.
func (m *Model) Tensors(from, to Mesh, firstReceiver int) (tensors []reshard.Tensor, unsplit []string, err error) {
	weights, tied := m.untie()
	roles := make([]role, len(weights))
	l := layout{config: m.config, tied: tied}
	for i, w := range weights {
		r := roleOf(w, m.config.Hidden)
		roles[i], l.layers, l.experts = r, max(l.layers, r.layer+1), max(l.experts, r.expert+1)
		l.stacked = l.stacked || r.stacked
		if r.style == unknown && max(from.TP, to.TP) > 1 {
			unsplit = append(unsplit, w.name)
		}
		tensors = append(tensors, reshard.Tensor{Name: w.name, Shape: w.shape, ElementSize: w.dtype.Size})
	}
	sent, err := l.place(weights, roles, from, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("--from: %w", err)
	}
	received, err := l.place(weights, roles, to, firstReceiver)
	if err != nil {
		return nil, nil, fmt.Errorf("--to: %w", err)
	}
	for i := range tensors {
		tensors[i].From, tensors[i].To = sent[i], received[i]
	}
	return tensors, unsplit, nil
}

// untie returns the weights without an output layer that is the embedding, and whether it is.
func (m *Model) untie() (weights []weight, tied bool) {
	tied = !slices.ContainsFunc(m.weights, isHead)
	if m.config.Tied != nil {
		tied = *m.config.Tied
	}
	// Some writers keep a tied weight under the output layer's name alone.
	twice := tied && slices.ContainsFunc(m.weights, func(w weight) bool { return roleOf(w, nil).embedding })
	return slices.DeleteFunc(slices.Clone(m.weights), func(w weight) bool { return twice && isHead(w) }), tied
}

// A layout puts a model on a mesh.
type layout struct {
	config          config
	tied, stacked   bool
	layers, experts int

	Mesh
	first int
}

func (l layout) place(weights []weight, roles []role, mesh Mesh, first int) ([][]reshard.Shard, error) {
	l.Mesh, l.first = mesh, first
	if l.PP > max(l.layers, 1) {
		return nil, hint.With(fmt.Errorf("pp=%d is more than the model's %d layers", l.PP, l.layers), "lower pp")
	}
	if l.EP > 1 && l.experts == 0 && !l.stacked {
		return nil, hint.With(fmt.Errorf("ep=%d, but the model has no experts", l.EP), "leave ep out")
	}
	// Weights with one placement share its shards, so the experts of all layers cost as much as one.
	placements, distinct, pieces := make([]placement, len(weights)), map[placement][]reshard.Shard{}, 0
	for i, w := range weights {
		p := l.placement(w, roles[i])
		if _, known := distinct[p]; !known {
			distinct[p], pieces = nil, pieces+l.Replicas*len(p.stages())*l.FSDP*(p.lastEP-p.firstEP+1)*l.TP
		}
		placements[i] = p
	}
	if pieces > maxPieces {
		return nil, fmt.Errorf("the ranks have more than the limit of %d unlike shards in all", maxPieces)
	}
	shards := make([][]reshard.Shard, len(weights))
	for i, p := range placements {
		if distinct[p] == nil {
			var err error
			if distinct[p], err = l.shards(weights[i].shape, p); err != nil {
				return nil, fmt.Errorf("%s: %w", weights[i].name, err)
			}
		}
		shards[i] = distinct[p]
	}
	return shards, nil
}

// A placement is all that decides a weight's shards on a mesh.
type placement struct {
	shape                 string
	style                 style
	stacked               bool
	firstStage, lastStage int // the same, but for a tied weight
	firstEP, lastEP       int
}

func (l *layout) placement(w weight, r role) placement {
	p := placement{shape: fmt.Sprint(w.shape), style: r.style, stacked: r.stacked, lastEP: l.EP - 1}
	if r.expert >= 0 {
		p.firstEP = r.expert * l.EP / l.experts
		p.lastEP = p.firstEP
	}
	switch {
	case r.layer >= 0:
		p.firstStage = r.layer * l.PP / l.layers
		p.lastStage = p.firstStage
	case l.tied && (r.embedding || r.head):
		p.lastStage = l.PP - 1
	case !r.embedding:
		p.firstStage, p.lastStage = l.PP-1, l.PP-1
	}
	return p
}

// stages returns the pipeline stages that have the weight.
func (p placement) stages() []int { return slices.Compact([]int{p.firstStage, p.lastStage}) }

// shards splits a weight between experts, then by TP, and then what is left by FSDP, as FSDP2 does.
func (l *layout) shards(shape []int64, p placement) (shards []reshard.Shard, err error) {
	index, stages := map[string]int{}, p.stages()
	for ep := p.firstEP; ep <= p.lastEP; ep++ {
		for tp := range l.TP {
			local := whole(shape)
			if p.stacked { // the same experts as if they were separate
				owned := func(ep int) int64 { return ints.CeilDiv(int64(ep)*shape[0], int64(l.EP)) }
				local[0] = []run{{owned(ep), owned(ep+1) - owned(ep)}}
			}
			if err := l.splitTP(local, p, tp); err != nil {
				return nil, err
			}
			for fsdp := range l.FSDP {
				for _, box := range local.chunk(l.FSDP, fsdp).boxes() {
					key := box.String()
					if _, ok := index[key]; !ok {
						index[key], shards = len(shards), append(shards, reshard.Shard{Box: box})
					}
					shard := &shards[index[key]]
					for i := range l.Replicas * len(stages) {
						shard.Ranks = append(shard.Ranks, l.first+l.rank(i/len(stages), stages[i%len(stages)], fsdp, ep, tp))
					}
				}
			}
		}
	}
	return shards, nil
}

func (l *layout) splitTP(local region, p placement, tp int) error {
	if l.TP == 1 || p.style == unknown || p.style == replicated {
		return nil
	}
	if p.stacked {
		local = local[1:]
	}
	rows := local[0][0]
	switch p.style {
	case inputs:
		local[1] = []run{local[1][0].chunk(l.TP, tp)}
	case outputs:
		local[0] = []run{rows.chunk(l.TP, tp)}
	case fusedPair:
		half := rows.size / 2
		local[0] = []run{run{0, half}.chunk(l.TP, tp), run{half, rows.size - half}.chunk(l.TP, tp)}
	default:
		runs, err := l.splitHeads(rows.size, p.style, tp)
		local[0] = runs
		return err
	}
	return nil
}

// splitHeads returns the rows of an attention projection that a TP rank has.
func (l *layout) splitHeads(rows int64, s style, tp int) (runs []run, err error) {
	if l.config.Heads == nil {
		return nil, hint.With(errors.New("tp needs the number of attention heads"), "put a config.json with num_attention_heads beside the weights")
	}
	heads, kvHeads, ranks := *l.config.Heads, *cmp.Or(l.config.KVHeads, l.config.Heads), int64(l.TP)
	if min(heads, kvHeads) < 1 || max(heads, kvHeads) > maxWidth {
		return nil, fmt.Errorf("config.json gives %d heads and %d KV heads, which must be from 1 to %d", heads, kvHeads, maxWidth)
	}
	if heads%ranks != 0 || kvHeads%ranks != 0 && ranks%kvHeads != 0 {
		return nil, hint.With(fmt.Errorf("tp=%d cannot split %d heads and %d KV heads", l.TP, heads, kvHeads),
			"tp must divide the heads, and divide or be a multiple of the KV heads")
	}
	blocks, total := map[style][]int64{queries: {heads}, keys: {kvHeads}, fusedQKV: {heads, kvHeads, kvHeads}}[s], int64(0)
	for _, n := range blocks {
		total += n
	}
	if rows%total != 0 {
		return nil, hint.With(fmt.Errorf("its %d rows are not %d equal heads", rows, total), "check that config.json belongs to these weights")
	}
	headDim, before := rows/total, int64(0)
	for _, n := range blocks {
		runs = append(runs, run{(before + int64(tp)*n/ranks) * headDim, max(n/ranks, 1) * headDim})
		before += n
	}
	return runs, nil
}
