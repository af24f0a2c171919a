"""Reads from a model's configuration what its attention needs, where no probe shows that."""

from typing import NamedTuple

import torch
from torch import nn

from lockstep._model.info import ModelInfo
from lockstep._model.mixers.hooks import layer_run_apart

# A number in a key is taken to be as large as one in the first weight, and at least this large.
_LEAST_NUMBER_BYTES = 2
# Eager attention keeps each head's probabilities in float32, again after casting or dropout, and
# dropout's mask.
_SCORE_BYTES = 9


class AttentionMemory(NamedTuple):
    """What a model's attention holds beyond its own tokens.

    Attributes:
        key_bytes: The bytes of one token's key and value in one layer.
        pair_bytes: The bytes that one layer is expected to keep for a pair of tokens.
        depth: The number of layers.
        copies_keys: Whether a layer may hold copies of its segments' keys, up to the limit
            ``MOST_KEYS_PER_TOKEN``. The CPU's kernel for blocks of queries holds none. A GPU's
            flash attention holds them only during a call, but with room for their gradients.
        repeats_prefixes: Whether some layers run on each sample apart.
    """

    key_bytes: int = 0
    pair_bytes: int = 0
    depth: int = 0
    copies_keys: bool = False
    repeats_prefixes: bool = False

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> "AttentionMemory":
        """Read a model's configuration. A model without one gets no segments."""
        if (config := (info := ModelInfo(model)).config) is None:
            return cls()
        each = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]

        def largest(*names: str) -> float:
            values = (getattr(layer, name, None) for layer in each for name in names)
            return max((value for value in values if isinstance(value, int | float)), default=0)

        heads = largest("num_attention_heads") or 1
        head = largest("head_dim", "qk_head_dim") or largest("hidden_size") // heads
        number = max(next(model.parameters()).element_size(), _LEAST_NUMBER_BYTES)
        is_special = largest("attention_dropout", "attn_pdrop") > 0 or info.attention == "eager"
        return cls(
            key_bytes=int(2 * (largest("num_key_value_heads") or heads) * head * number),
            pair_bytes=int(heads * _SCORE_BYTES) if info.attention == "eager" else 0,
            depth=int(largest("num_hidden_layers")),
            copies_keys=device.type != "cpu" or is_special,
            repeats_prefixes=layer_run_apart(info.backbone) is not None,
        )
