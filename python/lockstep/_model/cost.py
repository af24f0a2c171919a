"""The cost of a sample, which the planner balances."""

import operator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from lockstep._model.images.cost import products_per_token
from lockstep._planner import ask

# The weight of one pair of tokens over all layers. A larger weight gives the other terms,
# which are integers, more precision.
_PAIR = 16
_MOST_TOKEN, _MOST_SAMPLE = 2**24, 2**30  # which keep an epoch's cost within the planner's 62 bits


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A sample of ``n`` tokens costs ``sample + token*n + square*n*n + windowed*w``, in any unit.

    ``w`` is what is left of ``n*n`` for layers that look back at most ``window`` tokens:
    ``n*n`` up to the window, and ``2*window*n - window*window`` beyond it. Each token that
    stands for a part of an image also costs ``image``.

    Args:
        sample: What a sample costs whatever its length.
        token: What a token costs in the linear layers.
        square: What a pair of tokens costs in the layers that attend to the whole sample.
        windowed: What a pair of tokens costs in the layers that attend to a sliding window.
        window: The number of tokens in that sliding window.
        image: What a token of an image costs in the vision tower.
    """

    sample: int = 0
    token: int = 1
    square: int = 0
    windowed: int = 0
    window: int = 0
    image: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, operator.index(getattr(self, field.name)))

    def __call__(self, lengths: ArrayLike) -> NDArray[np.float64]:
        """Return the cost of a text of each length, as the planner computes it."""
        given = np.asarray(lengths)
        # The planner refuses a length that is out of range, so no such length may wrap around.
        data = np.clip(given, -1, 2**31 - 1).astype(np.int32).tobytes()
        answer = ask("costs", {"Cost": self._options()}, [data], kept=True)
        return np.frombuffer(answer.output, np.int64).astype(np.float64).reshape(given.shape)

    def _options(self) -> dict[str, int]:
        """Return the terms under the names of the planner's fields."""
        return {name.title(): value for name, value in vars(self).items()}

    @classmethod
    def from_config(cls, config: Any, *, on_cpu: bool = False) -> "Cost":
        """Count the multiplications of a transformers model, with its windows and active experts.

        Causal attention kernels skip half of all pairs of tokens. On a GPU those kernels are taken
        to run at half the speed of a matrix product, so all pairs are charged. On a CPU the kernel
        was measured to keep up with matrix products, so half of the pairs are charged.

        Args:
            config: The model's configuration.
            on_cpu: Whether the model will train on a CPU.
        """
        image, config = products_per_token(config), config.get_text_config()
        each = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]

        def size(*names: str, default: float = 0) -> float:
            """Return the first of these sizes that is set, as its mean if layers differ in it."""
            for name in names:
                values = [getattr(layer, name, None) for layer in each]
                if found := [v for v in values if isinstance(v, int | list | tuple) and v]:
                    return float(np.mean(found))
            return default

        hidden, heads = size("hidden_size", default=4096), size("num_attention_heads")
        layers = int(size("num_hidden_layers", default=1))
        head = size("head_dim", default=hidden / max(heads, 1))
        queries, keys = heads * head, size("num_key_value_heads", default=heads) * head
        inner = size("intermediate_size", "ffn_dim", "n_inner", default=hidden * 8 / 3)
        if active := size("num_experts_per_tok"):
            expert = size("moe_intermediate_size", default=inner)
            shared = size("n_shared_experts") * expert
            inner = active * expert + size("shared_expert_intermediate_size", default=shared)
        token = hidden * (layers * (2 * queries + 2 * keys + 3 * inner) + size("vocab_size"))

        window = int(size("sliding_window", "attention_chunk_size"))
        kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
        kinds = kinds or ["sliding_attention" if window else "full_attention"] * layers
        attending = [kind for kind in kinds if "attention" in kind and "linear" not in kind]
        if not (attending and queries):
            return cls()
        local = sum(kind.startswith(("sliding", "chunked")) for kind in attending) if window else 0
        windowed = round(_PAIR * local / len(attending))
        pair = (1 if on_cpu else 2) * queries * len(attending)
        return cls(
            token=_within(_PAIR * token / pair, 1, _MOST_TOKEN),
            square=_PAIR - windowed,
            windowed=windowed,
            window=window if windowed else 0,
            image=_within(_PAIR * image / pair, 0, _MOST_TOKEN),
        )

    @classmethod
    def _default_for(cls, config: Any) -> "Cost":
        """Return a model's cost on this machine's accelerator, to which it may yet be moved."""
        return cls.from_config(config, on_cpu=not torch.accelerator.is_available())

    def fit(self, batches: list[list[int]], seconds: ArrayLike) -> "Cost":
        """Return the cost, with this one's windows, that best explains the times of some batches.

        Args:
            batches: The lengths that the model ran in each batch, padding included.
            seconds: How long each took.
        """
        shape = self if self.square or self.windowed else Cost(square=_PAIR)
        attention = replace(shape, sample=0, token=0)
        # The first term is for what a batch costs whatever it holds, which no plan can move.
        terms = np.array([[1, len(n), sum(n), attention(n).sum()] for n in batches])
        _, sample, token, pairs = _non_negative_fit(terms / np.asarray(seconds)[:, None])
        if pairs * _MOST_TOKEN <= token:
            return Cost(sample=_within(_PAIR * sample / (token or 1), 0, _MOST_SAMPLE), token=_PAIR)
        return Cost(
            sample=_within(sample / pairs, 0, _MOST_SAMPLE),
            token=_within(token / pairs, 1, _MOST_TOKEN),
            square=shape.square,
            windowed=shape.windowed,
            window=shape.window,
        )


def _within(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)


def _non_negative_fit(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return weights, none negative, that bring each row's sum closest to 1."""
    scales = terms.max(axis=0)
    terms, used = terms / scales, np.ones(terms.shape[1], bool)
    while True:
        weights = np.zeros(terms.shape[1])
        weights[used] = np.linalg.lstsq(terms[:, used], np.ones(len(terms)), rcond=None)[0]
        if weights.min() >= 0:
            return np.asarray(weights / scales)
        used[weights.argmin()] = False
