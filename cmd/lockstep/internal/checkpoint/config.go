package checkpoint

import (
	"cmp"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/jsonfile"
)

type config struct {
	ModelType    string  `json:"model_type"`
	DType        string  `json:"dtype"`
	TorchDType   string  `json:"torch_dtype"`
	Text         *config `json:"text_config"`
	Quantization any     `json:"quantization_config"`
	Tied         *bool   `json:"tie_word_embeddings"`

	Layers  *int64 `json:"num_hidden_layers"`
	Hidden  *int64 `json:"hidden_size"`
	Vocab   *int64 `json:"vocab_size"`
	Heads   *int64 `json:"num_attention_heads"`
	KVHeads *int64 `json:"num_key_value_heads"`
	HeadDim *int64 `json:"head_dim"`

	AttentionBias bool `json:"attention_bias"`
	MLPBias       bool `json:"mlp_bias"`
}

// mlpConfig is read only from a config that is alone, since other families have lists in these fields.
type mlpConfig struct {
	Inner        *int64  `json:"intermediate_size"`
	ExpertInner  *int64  `json:"moe_intermediate_size"`
	Experts      *int64  `json:"num_experts"`
	LocalExperts *int64  `json:"num_local_experts"`
	SparseStep   *int64  `json:"decoder_sparse_step"`
	DenseLayers  []int64 `json:"mlp_only_layers"`
}

var configFormat = jsonfile.Format{Example: `{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, ` +
	`"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}`}

// readConfig reads a config.json. If it is alone, the weights are made from it.
func (m *Model) readConfig(path string, alone bool) error {
	var both struct {
		config
		mlpConfig
	}
	var target any = &both.config
	if alone {
		target = &both
	}
	file, err := configFormat.Read(path, nil, target)
	if err != nil {
		return err
	}
	m.Files, m.config = append(m.Files, path), both.config
	if alone {
		m.weights, err = describe(both.config, both.mlpConfig, file)
	} else if text := both.Text; text != nil {
		text.Tied = cmp.Or(text.Tied, both.Tied)
		m.config = *text
	}
	return err
}
