"""The log-probability of each label of a batch, in any layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor, nn

from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled
from lockstep._model.info import ModelInfo
from lockstep._model.targets import Targets

Statistics = Callable[[Tensor], Tensor]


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
    several samples share. To that end, the first call puts a hook on the model's output layer. The
    hook stays there, and does nothing in other calls.

    Under context parallelism all ranks must call this function together. All ranks must also run
    the backward pass from its result, even if the result is empty.

    Args:
        model: A causal language model, with any adapter or wrapper.
        batch: The model's keyword arguments, including ``labels``. The batch may be padded or
            packed, and may have shared or split samples.
        temperature: The number by which the logits are divided.
        statistics: A function that turns logits of shape ``[tokens, vocabulary]`` into numbers of
            shape ``[tokens, ...]``, such as entropies. The temperature is applied first.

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
    indices, rows = targets.places.unique(return_inverse=True)
    logits = _logits_at(model, info, batch, indices).float()
    logits = logits if temperature == 1 else logits / temperature
    rows, labels = rows.to(logits.device), targets.labels.to(logits.device)
    scores = logits.log_softmax(-1)[rows, labels]
    if statistics is None:
        return targets.put(scores)

    # The scores and the statistics travel in one exchange between ranks. Every rank's backward pass
    # then has that exchange, whichever of the two results its loss uses.
    numbers = statistics(logits)[rows]
    flat = numbers.reshape(len(rows), numbers.shape[1:].numel())
    both = targets.put(torch.cat([scores[:, None], flat], dim=1))
    return both[..., 0], both[..., 1:].reshape(both.shape[:2] + numbers.shape[1:]).to(numbers.dtype)


@dataclass
class _Selection:
    """The tokens for which one call needs logits.

    The model's ``logits_to_keep`` could not express this. It chooses the same columns of every row,
    and not all models have it.

    Attributes:
        head: The model's output layer, if the model names one.
        indices: The index of each chosen token in the flattened ``input_ids``.
        width: The number of tokens in each row of ``input_ids``.
        reached_head: Whether the head was given only the chosen tokens.
    """

    head: nn.Module | None
    indices: Tensor
    width: int
    reached_head: bool = False

    def pick(self, values: Tensor) -> Tensor:
        own = values[:, -self.width :]  # Prompt tuning adds tokens at the start of each row.
        return own.flatten(0, 1).index_select(0, self.indices.to(values.device))


_selection = CallState[_Selection]()


def _logits_at(
    model: nn.Module, info: ModelInfo, batch: Mapping[str, Any], indices: Tensor
) -> Tensor:
    """Run the model, and return the logits of the tokens at these indices of the batch."""
    head = info.core.get_output_embeddings() if info.core else None
    if head is not None:
        install_once(head, _before_head, before=True)
    selection = _Selection(head, indices, batch["input_ids"].shape[1])
    with _selection.holding(selection):
        output = model(**{name: value for name, value in batch.items() if name != "labels"})
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits[0] if selection.reached_head else selection.pick(logits)


def _before_head(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return _select_hidden_states(head, args) if _selection.in_use else None


@not_compiled
def _select_hidden_states(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    selection = _selection.get()
    if selection is None or selection.head is not head:
        return None
    selection.reached_head = True
    return selection.pick(args[0])[None], *args[1:]
