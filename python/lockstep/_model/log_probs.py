"""The log-probability of each label of a batch, in any layout."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, overload

import torch
from torch import Tensor, nn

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

    The result lines up with the batch's ``labels`` and ``seq_idx``, and is 0 where the label is
    -100. Logits are computed only for tokens that predict a label, and once for a shared one.

    Under context parallelism all ranks must call this together, and all must run the backward pass
    from its result, even if that is empty.

    Args:
        temperature: What to divide the logits by.
        statistics: Turns logits of shape ``[tokens, vocabulary]``, after the temperature, into
            numbers of shape ``[tokens, ...]``, such as entropies. They are then returned too, in
            the places of the labels that those tokens predict.
    """
    info = ModelInfo(model)
    if not info.causal or batch.get("labels") is None:
        cause = "the batch has no labels" if info.causal else f"{info.name} is no causal model"
        raise ValueError(f"{cause}\nhint: log_probs scores each label by the tokens before it")
    targets = Targets(batch)
    kept, rows = targets.places.unique(return_inverse=True)
    logits = _logits(model, info, batch, kept).float()
    logits = logits if temperature == 1 else logits / temperature
    rows, labels = rows.to(logits.device), targets.labels.to(logits.device)
    scores = logits.log_softmax(-1)[rows, labels]
    if statistics is None:
        return targets.put(scores)

    # In one exchange, so that no rank's backward pass depends on which of the two it uses.
    numbers = statistics(logits)[rows]
    flat = numbers.reshape(len(rows), numbers.shape[1:].numel())
    both = targets.put(torch.cat([scores[:, None], flat], dim=1))
    return both[..., 0], both[..., 1:].reshape(both.shape[:2] + numbers.shape[1:]).to(numbers.dtype)


def _logits(model: nn.Module, info: ModelInfo, batch: Mapping[str, Any], kept: Tensor) -> Tensor:
    """Return the logits of some tokens, which are numbered through all lines of the batch.

    ``logits_to_keep`` could only choose the same columns of every line, and not all models have it.
    """
    width, picked, caller = batch["input_ids"].shape[1], [], threading.get_ident()

    def pick(values: Tensor) -> Tensor:  # from the end, as prompt tuning adds tokens at the start
        return values[:, -width:].flatten(0, 1).index_select(0, kept.to(values.device))

    def before_head(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if threading.get_ident() != caller:  # another batch, as under lockstep.score
            return args
        picked.append(True)
        return pick(args[0])[None], *args[1:]

    head = info.core and info.core.get_output_embeddings()
    with head.register_forward_pre_hook(before_head) if head else contextlib.nullcontext():
        output = model(**{name: value for name, value in batch.items() if name != "labels"})
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits[0] if picked else pick(logits)
