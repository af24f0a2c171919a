"""One layer's attention, as the kernels are given it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.samples import Samples, Window
from lockstep._model.segments import Keys


@dataclass(frozen=True)
class AttentionCall:
    """States have the shape [1, heads, tokens, size]. A kernel returns [1, tokens, heads, size].

    Attributes:
        implementation: The name of the attention that the model was loaded with.
        queries: How many queries each sample or segment has.
        keys: Where each segment's keys lie, or None if all samples are whole.
        options: The other arguments that the layer gave its attention.
    """

    layer: nn.Module
    implementation: str
    query: Tensor
    key: Tensor
    value: Tensor
    queries: Samples
    keys: Keys | None
    window: Window | None
    options: dict[str, Any]

    @property
    def seen(self) -> Samples:
        """How many keys each sample or segment sees."""
        return self.keys.samples if self.keys else self.queries

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.query)

    @property
    def dropout(self) -> float:
        return self.options.get("dropout") or 0.0

    @property
    def scale(self) -> float | None:
        return self.options.get("scaling")

    @property
    def is_causal(self) -> bool:
        told = self.options.get("is_causal")
        return bool(getattr(self.layer, "is_causal", True) if told is None else told)

    @property
    def needs_eager(self) -> bool:
        """Whether sdpa, which has neither soft caps nor sinks, might give another result."""
        if self.implementation in ("sdpa", "eager"):
            return self.implementation == "eager"
        return any(self.options.get(name) is not None for name in ("softcap", "s_aux"))

    def lined_up(self) -> tuple[Tensor, Tensor]:
        """Return the keys and the values that each segment sees, end to end."""
        if self.keys is None:
            return self.key, self.value
        key, value = (
            states.to(self.dtype).transpose(1, 2).index_select(1, self.keys.index).transpose(1, 2)
            for states in (self.key, self.value)
        )
        return key, value


def compute_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else states.dtype
