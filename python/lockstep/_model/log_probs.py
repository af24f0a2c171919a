"""The log-probability of each label of a batch, in any layout."""

from collections.abc import Mapping
from typing import Any, overload

import torch
from torch import Tensor, nn

from lockstep._model.head import score_targets
from lockstep._model.head.fields import Statistics
from lockstep._model.info import ModelInfo
from lockstep._model.targets import Targets


@overload
def log_probs(model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1) -> Tensor: ...
@overload
def log_probs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1, statistics: Statistics
) -> tuple[Tensor, Tensor]: ...
def log_probs(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    temperature: float = 1,
    statistics: Statistics | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run a causal language model on a batch, and return each label's log-probability.

    Logits are computed only for the tokens that predict a label, and only once for a token that
    several samples share. They are computed in tiles of a few hundred tokens, and are not kept. To
    that end, the first call puts hooks on the model's output layer. The hooks stay there, and do
    nothing in other calls.

    Under context parallelism all ranks must call this function together. All ranks must also run
    the backward pass from its result, even if the result is empty.

    Args:
        model: A causal language model, with any adapter or wrapper.
        batch: The model's keyword arguments, including ``labels``. The batch may be padded or
            packed, and may have shared or split samples.
        temperature: The number by which the logits are divided.
        statistics: A function that turns logits of shape ``[tokens, vocabulary]`` into numbers of
            shape ``[tokens, ...]``, such as entropies. It is called for one tile at a time,
            and again in the backward pass. The temperature is applied first.

    Returns:
        The log-probabilities, in the shape of the batch's ``labels`` and ``seq_idx``. They are 0
        where the label is -100. If ``statistics`` is given, the result is a pair whose second
        tensor holds the statistics of the logits that predict each label.

    Raises:
        ValueError: If the model is not causal, or if the batch has no labels.
    """
    info = ModelInfo(model)
    if not info.causal or batch.get("labels") is None:
        cause = "the batch has no labels" if info.causal else f"{info.name} is no causal model"
        raise ValueError(f"{cause}\nhint: log_probs scores each label by the tokens before it")
    targets = Targets(batch)
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    scores, _ = score_targets(model, inputs, targets, temperature, statistics=statistics)
    if statistics is None:
        return targets.put(scores["log_probs"])

    # The scores and the statistics travel in one exchange between ranks. Every rank's backward pass
    # then has that exchange, whichever of the two results its loss uses.
    numbers = scores["statistics"]
    flat = numbers.reshape(len(numbers), numbers.shape[1:].numel())
    both = targets.put(torch.cat([scores["log_probs"][:, None], flat], dim=1))
    return both[..., 0], both[..., 1:].reshape(both.shape[:2] + numbers.shape[1:]).to(numbers.dtype)
