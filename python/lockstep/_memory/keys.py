"""Describes the copies of keys that segments need, which no probe of whole samples shows."""

from typing import NamedTuple

import torch
from torch import nn

from lockstep._model.info import ModelInfo

# A number in a key is taken to be as large as one in the first weight, and at least this large.
_LEAST_NUMBER_BYTES = 2


class KeyCopies(NamedTuple):
    """What a model's attention copies for a segment that has ancestors.

    Attributes:
        size: The bytes of one token's key and value in one layer.
        depth: The number of layers.
        are_saved: Whether attention keeps such copies for the backward pass. Only the CPU's kernel
            for blocks of queries does not.
    """

    size: int = 0
    depth: int = 0
    are_saved: bool = False

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> "KeyCopies":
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
        is_special = largest("sliding_window", "attention_chunk_size", "v_head_dim") > 0
        is_special |= largest("attention_dropout", "attn_pdrop") > 0 or info.attention == "eager"
        return cls(
            size=int(2 * (largest("num_key_value_heads") or heads) * head * number),
            depth=int(largest("num_hidden_layers")),
            are_saved=device.type != "cpu" or is_special,
        )
