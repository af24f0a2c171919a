package checkpoint

import (
	"slices"
	"strconv"
	"strings"
)

// A style is how tensor parallelism splits a weight.
type style int

const (
	unknown    style = iota // replicated, for want of a rule
	replicated              // on purpose
	outputs                 // "colwise": rows of the weight, and the bias
	inputs                  // "rowwise": columns of the weight, with the bias replicated
	queries                 // outputs, by whole heads
	keys                    // outputs, by whole KV heads, which are replicated if there are too few
	fusedQKV                // queries, keys and values, one after the other
	fusedPair               // outputs of two equal halves
)

// styles are by the name of the module that has the weight.
var styles = map[string]style{
	"q_proj": queries, "q_b_proj": queries, "kv_b_proj": queries, "k_proj": keys, "v_proj": keys,
	"qkv_proj": fusedQKV, "gate_up_proj": fusedPair,
	"gate_proj": outputs, "up_proj": outputs, "w1": outputs, "w3": outputs, "fc1": outputs,
	"o_proj": inputs, "out_proj": inputs, "down_proj": inputs, "w2": inputs, "fc2": inputs,
	"embed_tokens": outputs, "lm_head": outputs,
	"gate": replicated, "router": replicated, "shared_expert_gate": replicated,
	"q_a_proj": replicated, "kv_a_proj_with_mqa": replicated,
}

// A role is what a weight's name and shape say about it.
type role struct {
	style           style
	layer, expert   int  // or -1
	stacked         bool // the first dimension counts experts
	embedding, head bool
}

func isHead(w weight) bool { return strings.HasSuffix(w.name, "lm_head.weight") }

func roleOf(w weight, hidden *int64) role {
	words := strings.Split(w.name, ".")
	r := role{layer: numberAfter(words, "layers", "layer", "h", "blocks"), expert: numberAfter(words, "experts"), head: isHead(w)}
	r.stacked = r.expert < 0 && len(w.shape) >= 2 && slices.Contains(words, "experts")
	r.embedding = r.layer < 0 && (strings.Contains(w.name, "embed_tokens") || strings.Contains(w.name, "embeddings") ||
		slices.Contains(words, "wte") || slices.Contains(words, "wpe"))

	bias, dims := words[len(words)-1] == "bias", len(w.shape)
	if (bias || words[len(words)-1] == "weight") && len(words) > 1 {
		words = words[:len(words)-1]
	}
	if r.stacked {
		dims--
	}
	r.style = styles[words[len(words)-1]]
	switch {
	case dims > 2 || dims == 2 && r.stacked && r.transposed(w.shape, hidden):
		r.style = unknown
	case dims == 2:
	case dims == 0 || !bias || r.style == unknown || r.style == inputs:
		r.style = replicated
	}
	return r
}

// transposed reports stacked experts whose matrices have inputs as rows, unlike nn.Linear's.
func (r role) transposed(shape []int64, hidden *int64) bool {
	if r.style == inputs {
		return hidden != nil && shape[1] != *hidden
	}
	return hidden != nil && shape[2] != *hidden
}

// numberAfter returns the number that follows one of some words in a name, or -1.
func numberAfter(words []string, markers ...string) int {
	for i, word := range words[1:] {
		if n, err := strconv.ParseUint(word, 10, 20); err == nil && slices.Contains(markers, words[i]) {
			return int(n)
		}
	}
	return -1
}
