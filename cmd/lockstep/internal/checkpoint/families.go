package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
	"github.com/lockstep/lockstep/internal/hint"
)

// Limits on what a config.json alone may describe.
const (
	maxWidth   = 1 << 24
	maxWeights = 1 << 20
)

// families are the model types whose weights follow from their config.json.
var families = []string{"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"}

// A builder lists weights. It keeps its first error, after which sizes are 1.
type builder struct {
	file    *jsonfile.File
	dtype   DType
	weights []weight
	err     error
}

// size returns a field of the config, or a default if there is one.
func (b *builder) size(field string, value *int64, otherwise int64) int64 {
	switch {
	case b.err != nil:
	case value == nil && otherwise > 0:
		return otherwise
	case value == nil:
		b.err = hint.With(fmt.Errorf("%s: %s is missing", b.file.Name, field), "the file should look like %s", configFormat.Example)
	case *value < 1 || *value > maxWidth:
		b.err = b.file.At(fmt.Errorf("%s must be from 1 to %d, not %d", field, maxWidth, *value), field)
	default:
		return *value
	}
	return 1
}

func (b *builder) add(name string, shape ...int64) {
	if len(b.weights) == maxWeights {
		b.err = fmt.Errorf("%s: the model has more than the limit of %d tensors", b.file.Name, maxWeights)
	}
	b.weights = append(b.weights, weight{name, b.dtype, shape})
}

func (b *builder) linear(name string, out, in int64, bias bool) {
	b.add(name+".weight", out, in)
	if bias {
		b.add(name+".bias", out)
	}
}

func (b *builder) mlp(prefix string, names [3]string, inner, hidden int64, bias bool) {
	b.linear(prefix+names[0], inner, hidden, bias)
	b.linear(prefix+names[1], inner, hidden, bias)
	b.linear(prefix+names[2], hidden, inner, bias)
}

// describe lists the weights that save_pretrained writes for a config.
func describe(c config, mlp mlpConfig, file *jsonfile.File) ([]weight, error) {
	family := cmp.Or(c.ModelType, "llama")
	if !slices.Contains(families, family) {
		return nil, hint.With(file.At(fmt.Errorf("the weights of a %.40q model do not follow from its config", family), "model_type"),
			"give the directory with its safetensors files; a config is enough for %s", strings.Join(families, ", "))
	}
	if c.Quantization != nil {
		return nil, hint.With(file.At(errors.New("the weights of a quantized model do not follow from its config"), "quantization_config"),
			"give the directory with its safetensors files, or the config of the model before quantization")
	}
	dtype, err := ParseDType(cmp.Or(c.DType, c.TorchDType, "bf16"))
	if err != nil {
		return nil, file.At(err, "dtype")
	}

	b := builder{file: file, dtype: dtype}
	layers, hidden := b.size("num_hidden_layers", c.Layers, 0), b.size("hidden_size", c.Hidden, 0)
	vocab := b.size("vocab_size", c.Vocab, 0)
	b.add("model.embed_tokens.weight", vocab, hidden)
	for layer := int64(0); layer < layers && b.err == nil; layer++ {
		prefix := fmt.Sprintf("model.layers.%d.", layer)
		b.add(prefix+"input_layernorm.weight", hidden)
		b.attention(prefix+"self_attn.", family, c, hidden)
		b.add(prefix+"post_attention_layernorm.weight", hidden)
		b.feedForward(prefix, family, mlp, layer, hidden, c.MLPBias && family == "llama")
	}
	b.add("model.norm.weight", hidden)
	if c.Tied == nil || !*c.Tied {
		b.add("lm_head.weight", vocab, hidden)
	}
	return b.weights, b.err
}

func (b *builder) attention(prefix, family string, c config, hidden int64) {
	heads := b.size("num_attention_heads", c.Heads, 0)
	// Only Llama's default for the KV heads follows from the other fields.
	kvHeads, headDim := int64(0), hidden/heads
	switch family {
	case "llama":
		kvHeads = heads
	case "qwen3":
		headDim = 128
	}
	kvHeads, headDim = b.size("num_key_value_heads", c.KVHeads, kvHeads), b.size("head_dim", c.HeadDim, headDim)
	qwen3 := strings.HasPrefix(family, "qwen3")
	bias := c.AttentionBias && (qwen3 || family == "llama")
	b.linear(prefix+"q_proj", heads*headDim, hidden, bias || family == "qwen2")
	b.linear(prefix+"k_proj", kvHeads*headDim, hidden, bias || family == "qwen2")
	b.linear(prefix+"v_proj", kvHeads*headDim, hidden, bias || family == "qwen2")
	b.linear(prefix+"o_proj", hidden, heads*headDim, bias)
	if qwen3 {
		b.add(prefix+"q_norm.weight", headDim)
		b.add(prefix+"k_norm.weight", headDim)
	}
}

func (b *builder) feedForward(prefix, family string, c mlpConfig, layer, hidden int64, bias bool) {
	names := [3]string{"gate_proj", "up_proj", "down_proj"}
	var experts, inner int64
	switch {
	case family == "mixtral":
		prefix, names = prefix+"block_sparse_moe.", [3]string{"w1", "w3", "w2"}
		experts, inner = b.size("num_local_experts", c.LocalExperts, 0), b.size("intermediate_size", c.Inner, 0)
	case family == "qwen3_moe" && !slices.Contains(c.DenseLayers, layer) && (layer+1)%b.size("decoder_sparse_step", c.SparseStep, 1) == 0:
		prefix += "mlp."
		experts, inner = b.size("num_experts", cmp.Or(c.Experts, c.LocalExperts), 0), b.size("moe_intermediate_size", c.ExpertInner, 0)
	default:
		b.mlp(prefix+"mlp.", names, b.size("intermediate_size", c.Inner, 0), hidden, bias)
		return
	}
	b.add(prefix+"gate.weight", experts, hidden)
	for expert := int64(0); expert < experts && b.err == nil; expert++ {
		b.mlp(fmt.Sprintf("%sexperts.%d.", prefix, expert), names, inner, hidden, false)
	}
}
