"""Builds every causal model type of transformers at a tiny size.

A tiny model keeps what is special about its family. It has a layer of each kind that the full
model has, and its windows, chunks and indexers are so small that a sample of twenty tokens
exceeds them. No weight is zero, so a leak between samples changes the outputs.
"""

import dataclasses
import inspect
import re
import sys
from unittest import SkipTest

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 200
ORDINARY_TOKENS = range(3, 150)  # no model gives one of these a meaning of its own
WIDTH = 32
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
WINDOW = 12
MOST_WEIGHTS = 5_000_000

# An indexer with few heads gives many keys a score of zero, and its top-k is then arbitrary. This
# is the only setting that may grow.
INDEXER_HEADS = r"index(er)?_n_heads"
# The limit of each whole-number setting whose name matches a pattern. The first match counts.
SIZES = {
    r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w+_vocab(_size)?(_base)?": 50,
    r"attention_hidden_size": 2 * WIDTH,
    r"attention_head_dim": 2 * HEAD_WIDTH,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|\w+_embed(ding)?_(dim|size)": WIDTH,
    r"word_embed_proj_dim|lru_width|(out|backbone)_hidden_size|projection_dim": WIDTH,
    r"hidden_size_global|adapter_(in|out)\w+": WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|feed_forward_size|d_?ff|d_inner|dim_ff": 48,
    r"(\w+_)?num_(key_value|kv|key)_heads|num_query_groups|kv_n_heads": HEADS // 2,
    r"indexer_kv_heads": 1,
    INDEXER_HEADS: 32,
    r"(\w+_)?(attention_heads|n_heads?|num_heads|num_value_heads)": HEADS,
    r"qk_head_dim": 2 * HEAD_WIDTH,
    r"index(er)?_head_dim": 2 * HEAD_WIDTH,
    r"\w*head_?dim|attention_head_size|d_head|dim_head|d_kv|kv_channels": HEAD_WIDTH,
    r"\w+_(low)?rank|hidden_size_per_layer_input|router_hidden_size|d_rel": 8,
    r"rotary_dim|\w*state_size|mamba_d_state": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|\w*window_size|local_attention(_window_len)?|rel_extent": WINDOW,
    r"floor_scale|log_scaling_n_floor": WINDOW,  # attention is scaled from this position onwards
    r"attention_chunk_size|(mamba_)?chunk_size|\w+_attn_chunk_length|block_size": 8,
    r"index_topk|indexer_budget|keep_window_size": 8,
    r"index_topk_blocks|index_block_size|hc_mult|hc_count|hc_sinkhorn_iters": 2,
    r"\w+_compress_ratio|split_ngram_parts|heads_per_ngram|n_shared_experts": 2,
}
DEPTH = r"num_hidden_layers|n_layers?|num_(\w+coder_)?layers|\w+coder_layers|num_blocks|depth"
LAYER_NUMBERS = r"moe_layers|full_attn_idxs|kv_source_layers"
NOISE = r"\w*(dropout|pdrop|layerdrop|jitter|drop_path)\w*"
REQUIRED = (  # some configs have no default for these sizes
    r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts|indexer_\w+"
)
FIRST_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# What the rules above cannot know, by the `model_type` of a config or of a part of a config.
FULL, SLIDING, INDEXED = "full_attention", "sliding_attention", "indexed_attention"
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8}
LFM = {"num_hidden_layers": 2, "layer_types": ["conv", FULL], "full_attn_idxs": [1]}
NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 2}
INKLING = {"n_layers_per_attn_res_block": 2}
EXCEPTIONS = {
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "blt": {"patching_threshold": 5.1, "use_cache": False},
    "cohere_compass_text": {
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {SLIDING: ROPE | {"mrope_section": [1, 1, 2]}, FULL: None},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 6},
        "index_topk": 4,
        "o_groups": 2,
        "partial_rotary_factor": 0.5,
    },
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        **{f"n_{part}_layers": 1 for part in ("input", "recurrent", "output")},
    },
    "dots3_note_text": {
        "head_dim": 16,
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), HEADS),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_v_head_dim"), 8),
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
    },
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64},
    "gemma3n_text": SHARED_KEYS
    | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KEYS | {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 2},
    "inkling2_loop_text": INKLING
    | {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
    },
    "inkling2_text": INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, INDEXED, INDEXED],
        "head_dim": 16,
        "index_compression": 2,
        "index_pool_size": 16,
        "index_num_heads": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 1,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "lfm2": LFM,
    "lfm2_moe": LFM,
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": [FULL, INDEXED],
        "mlp_layer_types": ["dense", "sparse"],
        "index_n_heads": 2,
    },
    "qwen4_exp_text": NGRAMS,
    "qwen4_moe_text": NGRAMS,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds": False,
        "hash_seed": 0,
        **dict.fromkeys(("local_attn_chunk_length", "lsh_attn_chunk_length"), 1),
        **dict.fromkeys(("local_num_chunks_before", "lsh_num_chunks_before"), WINDOW),
        "num_buckets": 4,
    },
    "xlm": {"causal": True},
    "xlstm": {"qk_dim_factor": 1.0, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}

# Model types that are not language models that could be trained on text by themselves.
DRAFTS = "It drafts tokens from another model's keys and values, and cannot run by itself."
MUSIC = "It predicts several streams of audio codes, and takes no text."
NOT_BUILT = {
    "gemma4_assistant": DRAFTS,
    "gemma4_unified_assistant": DRAFTS,
    "gemma3n": "Its vision tower needs timm. Its language model is `gemma3n_text`.",
    "musicgen": MUSIC,
    "musicgen_melody": MUSIC,
}


def causal_kinds():
    """Return the name of each causal model type that transformers has."""
    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_model(kind, **options):
    """Return a seeded, tiny model in float32 without dropout. `from_config` gets the options."""
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise SkipTest(f"this transformers has no {kind}")
    if kind in NOT_BUILT:
        raise SkipTest(NOT_BUILT[kind])
    options = {"dtype": torch.float32} | options
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(tiny_config(kind), **options)
    assert model.num_parameters() < MOST_WEIGHTS, f"{kind} has a size that no rule shrinks"
    randomize(model)
    return model


def tiny_config(kind):
    full = hf.AutoConfig.for_model(kind)
    return type(full)(**tiny_settings(full))


def tiny_settings(config):
    """Return the settings that make a config tiny, with those of its parts."""
    settings = {}
    values = arguments_of(config)
    special_tokens = iter(range(VOCABULARY - 1, ORDINARY_TOKENS.stop, -1))
    for name, value in values.items():
        if value is None and re.fullmatch(REQUIRED, name):
            value = sys.maxsize
        if isinstance(value, hf.PretrainedConfig):
            settings[name] = tiny_settings(value) | {"model_type": value.model_type}
        elif name == "is_decoder":
            settings[name] = True
        elif name == "mlp_only_layers" and value:
            settings[name] = [0]
        elif name.startswith("use_") and name.endswith("_kernels"):
            settings[name] = False
        elif isinstance(value, float) and re.fullmatch(NOISE, name):
            settings[name] = 0.0
        elif name in FIRST_TOKENS and value is not None:
            settings[name] = FIRST_TOKENS[name]
        elif type(value) is not int:
            continue
        elif re.fullmatch(r"\w+_token_(id|index)", name):
            settings[name] = next(special_tokens)
        elif re.fullmatch(DEPTH, name):
            settings[name] = 2
        elif pattern := next((p for p in SIZES if re.fullmatch(p, name)), None):
            is_limit = pattern != INDEXER_HEADS
            settings[name] = min(value, SIZES[pattern]) if is_limit else SIZES[pattern]
    if "kv_lora_rank" in values or values.get("num_key_value_heads", 0) == values.get(
        "num_attention_heads"
    ):
        settings["num_key_value_heads"] = HEADS
    return settings | one_layer_of_each_kind(values) | EXCEPTIONS.get(config.model_type, {})


def arguments_of(config):
    """Return the value that a config has for each argument of its class."""
    stored = vars(config)
    names = inspect.signature(type(config)).parameters
    if dataclasses.is_dataclass(config):
        names = [field.name for field in dataclasses.fields(config)]
    keys = {name: config.attribute_map.get(name, name) for name in names}
    return {name: stored[key] for name, key in keys.items() if key in stored}


def one_layer_of_each_kind(values):
    """Return the depth and the lists with an entry for each layer, for as few layers as will do."""
    depth = values.get("num_hidden_layers")
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth
        if not re.fullmatch(LAYER_NUMBERS, name)
    }
    if not lists:
        return {}
    layers = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    layers = layers * 2 if len(layers) == 1 else layers
    columns = map(list, zip(*layers, strict=True))
    return {"num_hidden_layers": len(layers), **dict(zip(lists, columns, strict=True))}


@torch.no_grad()
def randomize(model):
    """Give the weights sizes like those of a trained model, so that each layer matters."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=min(0.3, 0.6 * weight.shape[-1] ** -0.5))
        elif weight.is_floating_point():
            size = float(weight.abs().mean().clamp(max=1)) or 1
            weight.add_(torch.randn_like(weight), alpha=0.2 * size)
